"""The torch modules that run an architecture."""
