"""What the kernels in Gluon share. Import it only where `Gpu.gluon` holds."""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_TYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.int16: gl.int16,
    torch.int8: gl.int8,
}
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # a vector in shared memory
# These were renamed after Triton 3.6.
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def barriers(SIZE: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """SIZE barriers in shared memory, each of which opens after COUNT arrivals.

    Make none that the kernel never uses. The compiler gives its memory to something else, and the
    GPU writes the barrier back over that when another process takes its turn.
    """
    made = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(SIZE):
        mbarrier.init(made.index(at), count=COUNT)
    return made


@gluon.jit
def shared_tiles(
    KIND: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tensor:
    """COUNT tiles in shared memory, laid out as the tensor cores read them."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], KIND)
    return gl.allocate_shared_memory(KIND, [COUNT, ROWS, COLUMNS], LAYOUT)


@functools.cache
def _shared_layout(dtype: torch.dtype, *block: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), _TYPES[dtype])


def describe(matrix: Tensor, block: list[int]) -> TensorDescriptor:
    """For the copy engine, which lays a block out as the tensor cores read it."""
    return TensorDescriptor.from_tensor(matrix, block, _shared_layout(matrix.dtype, *block))
