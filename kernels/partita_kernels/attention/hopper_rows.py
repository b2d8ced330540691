"""How the attention kernels in Gluon share out work items, and lay their rows out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def program_at(turn: gl.tensor) -> gl.tensor:
    """Items come longest first, so going back and forth over them evens out the work."""
    own, width = gl.program_id(0), gl.num_programs(0)
    return turn * width + gl.where(turn % 2 == 0, own, width - 1 - own)


@gluon.jit
def rows_of(item: gl.tuple, block: gl.tensor, lanes: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The token and head of each of these rows of a tile, and whether it exists."""
    GROUP: gl.constexpr = V.heads // V.kv_heads
    BLOCKS: gl.constexpr = V.blocks // V.kv_heads
    member = block % BLOCKS * V.tile_heads + lanes % V.tile_heads
    live = (lanes // V.tile_heads < item[1]) & (member < GROUP)
    tokens = item[0] + gl.minimum(lanes // V.tile_heads, item[1] - 1)
    return tokens.to(gl.int64), block // BLOCKS * GROUP + member, live
