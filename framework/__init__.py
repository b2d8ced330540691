"""Partita's internals. The public Python surface is the `partita` module."""
