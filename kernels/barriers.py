"""What the kernels in Gluon share. Only they may import it: it needs Triton 3.6."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def barriers(SIZE: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """SIZE barriers in shared memory, each of which opens after COUNT arrivals."""
    made = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(SIZE):
        mbarrier.init(made.index(at), count=COUNT)
    return made
