"""Passing partial sums to the program that completes their unit. `units.py` says which that is.

Each half of a program has a tile of float32 and a flag. The flags start as uninitialised memory:
a raised one holds RAISED, which no other data is likely to, and whoever takes the sums lowers it.
A program waits only for those before it, and they hand over before they wait, so none deadlocks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from partita_kernels.gemm.hopper import units
from partita_kernels.gemm.hopper.units import BLOCK, ROWS
from partita_kernels.gluon import thread_barrier

RAISED = gl.constexpr(0x7FF5_A3C1_7FB9_6E2D)  # a NaN in either half, unlike any that a GPU makes


@gluon.jit
def _places(tiles: gl.tensor, slot: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A thread holds four sums of every eight columns. They lie together, after those of the
    thread before it, so that a warp moves whole lines."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) % 128
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, like.type.layout))[None, :]
    offsets = columns // 8 * (4 * 128) + gl.zeros_like(like, dtype=gl.int32)
    return tiles + (slot * (ROWS * BLOCK) + 4 * thread) + offsets


@gluon.jit
def _store(places: gl.tensor, sums: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "st.global.cg.v4.f32 [$4], {$8, $9, $10, $11};",
        "=f,=f,=f,=f,l,l,l,l,f,f,f,f", [places.to(gl.int64), sums], gl.float32, False, 4,
    )  # fmt: skip


@gluon.jit
def _load(places: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];",
        "=f,=f,=f,=f,l,l,l,l", [places], gl.float32, False, 4,
    )  # fmt: skip


@gluon.jit
def give(sums: gl.tuple, room: gl.tuple, SIDE: gl.constexpr) -> None:
    tiles, flags = room
    slot = 2 * gl.program_id(0) + SIDE
    places = _places(tiles, slot, sums[0])
    _store(places, sums[0])
    _store(places + ROWS * BLOCK // 2, sums[1])
    thread_barrier()
    gl.atomic_xchg(flags + slot, RAISED, sem="release")


@gluon.jit
def take(
    sums: gl.tuple,
    unit: gl.tensor,
    work: gl.tuple,
    room: gl.tuple,
    SIDE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Add the sums of the teams that took the unit's earlier steps, the nearest first."""
    left, right = sums
    tiles, flags = room
    giver = gl.program_id(0)
    while units.team_start(giver, work, V) > unit * (V.inputs // BLOCK):
        giver -= gl.cdiv(work[1], ROWS)
        while gl.atomic_xchg(flags + 2 * giver + SIDE, 0, sem="acquire") != RAISED:
            pass
        places = _places(tiles, 2 * giver + SIDE, left)
        left += _load(places)
        right += _load(places + ROWS * BLOCK // 2)
    return left, right
