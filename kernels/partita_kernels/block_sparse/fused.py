"""The Triton kernels, under the reference's names."""

from partita_kernels.block_sparse.attention import attend, attend_groups
from partita_kernels.block_sparse.choice import choose

__all__ = ["attend", "attend_groups", "choose"]
