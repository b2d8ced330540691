# Every prompt is computed in full.
reuse_prefixes: false
