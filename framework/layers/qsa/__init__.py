"""Qwen Sparse Attention (QSA): grouped-query attention over the groups that an indexer chooses."""
