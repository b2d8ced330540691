"""Choices, refusals and memory arithmetic, made without torch or weights."""
