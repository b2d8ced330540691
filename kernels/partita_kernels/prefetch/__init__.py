"""Bringing weights into the L2 cache while small kernels leave the memory idle.

Only that pays: prefetching the KV cache, or a guess of the next layer's experts, slows a step.
"""
