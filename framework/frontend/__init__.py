"""Requests as text: admission, tokenising, detokenising and stops."""
