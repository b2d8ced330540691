"""KV pages and the radix tree over them. Plain data: no torch, no I/O."""
