"""JSONL files of requests, answered through the same wire formats as the routes."""
