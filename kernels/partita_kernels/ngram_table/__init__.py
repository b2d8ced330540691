"""Embeddings of hashed n-grams, which gates add to every residual stream."""
