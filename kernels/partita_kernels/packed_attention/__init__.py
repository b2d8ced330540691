"""Attention in both directions within each of several sequences that lie end to end."""
