"""Which unit a program takes next. A unit is up to ROWS tokens against two blocks of weight rows.

Programs take every n-th unit. The experts' down GEMM instead starts on the SMs that the
gated one has left, and claims units as it goes, so that memory is never idle between the two.
It waits for each expert's inner rows, not for the launch.

A dense GEMM whose last wave would be part empty is cut by steps instead, as in Stream-K. A team has
a program for each tile of tokens, and an equal range of all the columns' steps. It goes through
its columns backwards, so the sums that another team completes are ready long before their turn.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from partita_kernels import operands
from partita_kernels.gluon import FLAT, barriers, thread_barrier

BLOCK, ROWS, STAGES = gl.constexpr(operands.GROUP), gl.constexpr(128), gl.constexpr(4)
BAND = gl.constexpr(16)  # tiles of tokens that run together, so that they share weights in L2
CLAIMS = gl.constexpr(8)  # more than STAGES + 1, so that none is overwritten before it is read


@dataclass(frozen=True)
class Variant:
    inputs: int  # in bytes
    outputs: int
    columns: int  # units across the outputs
    activation: str | None  # gated, if set
    experts: int  # 0: a dense GEMM
    padded_experts: int
    choices: int
    blocked: bool  # fp8_block; otherwise a token and an output have one scale each
    claims: bool  # the down GEMM of experts in fp8_block
    shares: bool  # teams cut the steps evenly


@gluon.constexpr_function
def in_each_warp(size: int, warps: int) -> Any:
    return gl.SliceLayout(0, gl.BlockedLayout([1, max(1, size // 32)], [1, 32], [warps, 1], [1, 0]))


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def survey(tokens: gl.tensor, counts: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The number of units, where each expert's tiles and rows end, and room for claims.

    The `work` that other functions take is (units, tokens, ends, members, progress, claims).
    """
    ends = gl.allocate_shared_memory(gl.int32, [2, V.padded_experts], FLAT)
    claims = ()  # type: tuple
    if V.claims:
        claims = gl.allocate_shared_memory(gl.int32, [CLAIMS, 1], FLAT), barriers(CLAIMS, 1)
    if V.experts > 0:
        experts = gl.arange(0, V.padded_experts, gl.BlockedLayout([1], [32], [4], [0]))
        sizes = gl.load(counts + experts, experts < V.experts, 0, cache_modifier=".cg")
        ends.index(0).store(gl.associative_scan(gl.cdiv(sizes, ROWS), 0, _add))
        ends.index(1).store(gl.associative_scan(sizes, 0, _add))
        tiles = gl.sum(gl.cdiv(sizes, ROWS), 0)
    else:
        tiles = gl.cdiv(tokens, ROWS)
    return tiles * V.columns, ends, claims


@gluon.jit
def locate(unit: gl.tensor, work: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """A unit's expert, its first place among that expert's pairs, its first sorted row, the
    expert's rows from there on, and its first output column."""
    WIDTH: gl.constexpr = 2 * BLOCK if V.activation is None else BLOCK
    if V.shares:
        first = gl.program_id(0) % gl.cdiv(work[1], ROWS) * ROWS
        return 0, 0, first, work[1] - first, unit * WIDTH
    elif V.experts == 0:
        tokens, within = work[1], unit % (BAND * V.columns)
        first_tile = unit // (BAND * V.columns) * BAND
        height = gl.minimum(gl.cdiv(tokens, ROWS) - first_tile, BAND)
        first = (first_tile + within % height) * ROWS
        return 0, 0, first, tokens - first, within // height * WIDTH
    else:
        LAYOUT: gl.constexpr = in_each_warp(V.padded_experts, gl.num_warps())
        tile_ends, row_ends = work[2].index(0).load(LAYOUT), work[2].index(1).load(LAYOUT)
        passed = tile_ends <= unit // V.columns
        place = (unit // V.columns - gl.max(gl.where(passed, tile_ends, 0), 0)) * ROWS
        first = gl.max(gl.where(passed, row_ends, 0), 0) + place
        end = gl.min(gl.where(passed, 2**31 - 1, row_ends), 0)
        return gl.sum(passed.to(gl.int32), 0), place, first, end - first, unit % V.columns * WIDTH


@gluon.jit
def team_start(program: gl.tensor, work: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """The first step of a program's team, counted through all the columns."""
    members = gl.cdiv(work[1], ROWS)
    return program // members * (V.columns * V.inputs // BLOCK) // (gl.num_programs(0) // members)


@gluon.jit
def _team_range(work: gl.tuple, V: gl.constexpr) -> gl.tuple:
    next_team = gl.program_id(0) + gl.cdiv(work[1], ROWS)
    return team_start(gl.program_id(0), work, V), team_start(next_team, work, V)


@gluon.jit
def steps_of(unit: gl.tensor, work: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The range of a unit's steps that falls to this program."""
    DEPTH: gl.constexpr = V.inputs // BLOCK
    if V.shares:
        begin, end = _team_range(work, V)
        return gl.maximum(begin - unit * DEPTH, 0), gl.minimum(end - unit * DEPTH, DEPTH)
    else:
        return 0, DEPTH


@gluon.jit
def first_unit(work: gl.tuple, V: gl.constexpr) -> gl.tensor:
    if V.shares:
        return (_team_range(work, V)[1] - 1) // (V.inputs // BLOCK)
    else:
        return gl.program_id(0)


@gluon.jit
def pairs_at(lanes: gl.tensor, where: gl.tuple, work: gl.tuple) -> gl.tensor:
    expert, place, _, count, _ = where
    members = work[3] + expert * work[1] + place
    return gl.load(members + lanes, lanes < count, 0, cache_modifier=".cg")


@gluon.jit
def claim(turn: gl.tensor, work: gl.tuple) -> None:
    """Take the unit after `turn`, and tell the program's other warps."""
    slots, filled = work[5]
    unit = gl.num_programs(0) + gl.atomic_add(work[4], 1, sem="relaxed")
    slots.index(turn % CLAIMS).store(gl.full([1], unit, gl.int32, in_each_warp(1, gl.num_warps())))
    mbarrier.arrive(filled.index(turn % CLAIMS))


@gluon.jit
def unit_after(unit: gl.tensor, turn: gl.tensor, work: gl.tuple, V: gl.constexpr) -> gl.tensor:
    if V.shares:
        return gl.where(_team_range(work, V)[0] < unit * (V.inputs // BLOCK), unit - 1, work[0])
    elif V.claims:
        slots, filled = work[5]
        mbarrier.wait(filled.index(turn % CLAIMS), turn // CLAIMS & 1)
        return gl.max(slots.index(turn % CLAIMS).load(in_each_warp(1, gl.num_warps())), 0)
    else:
        return unit + gl.num_programs(0)


@gluon.jit
def announce_rows(rows: gl.tensor, expert: gl.tensor, work: gl.tuple) -> None:
    """One block of so many of the expert's inner rows has been stored."""
    thread_barrier()
    gl.atomic_add(work[4] + 1 + expert, rows, sem="release")


@gluon.jit
def await_rows(where: gl.tuple, work: gl.tuple, V: gl.constexpr) -> None:
    expert, place, _, count, _ = where
    expected = (place + count) * (V.inputs // BLOCK)
    while gl.atomic_add(work[4] + 1 + expert, 0, sem="acquire") < expected:
        pass
