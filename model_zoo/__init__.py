"""One file a family: its structure and checkpoint names."""
