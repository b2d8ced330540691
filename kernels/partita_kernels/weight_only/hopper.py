"""GEMMs with 4-bit weights on Hopper, in Triton's Gluon.

One warp has the copy engine fill a ring of buffers with codes and tokens. Four others decode 64
rows of weights in their registers, while the tensor cores multiply the rows before.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.activation.fused import activate, activate_gated
from partita_kernels.activation.reference import halves
from partita_kernels.gemm.tile import Tiles, tile_order
from partita_kernels.gluon import barriers, describe, tma_load
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import Matrix, cdiv
from partita_kernels.weight_only import decoding
from partita_kernels.weight_only.decoding import CHUNK, RUN
from partita_kernels.weight_only.hopper_decoding import (
    ROWS,
    accumulator_layout,
    decode_chunk,
    load_tables,
    operand_layout,
    side_lines,
)
from partita_kernels.weight_only.sorting import Sorted
from partita_kernels.weight_only.tile import GemmVariant, variant_of

BY_TOKEN = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
COPY_REGISTERS = gl.constexpr(24)
BUSY_TOKENS = gl.constexpr(128)  # from here on, the tensor cores and not the memory set the pace


@dataclass(frozen=True, kw_only=True)
class _Variant(GemmVariant):
    sides: int  # MMAs for each chunk: the gate's and up's, or those of adjacent rows
    stages: int


@gluon.jit
def _load_codes(codes: gl.tensor, at: gl.tensor, MMA: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """[ROWS, RUN] words. A step's MMAs go chunk by chunk, with every side of a chunk in turn."""
    side = codes.index(at * P.sides + MMA % P.sides)
    return side.slice(MMA // P.sides * RUN, RUN, dim=1).load(operand_layout(P.m))


@gluon.jit
def _copy_codes(
    w: gl.tensor, work: gl.tuple, turn: gl.tensor, ring: gl.tuple, P: gl.constexpr
) -> None:
    place, begin, at = work[0], work[2], turn % P.stages
    codes, _, full, _ = ring
    mbarrier.expect(full.index(at), P.sides * ROWS * P.k // 2 + 2 * P.m * P.k)
    for SIDE in gl.static_range(P.sides):
        corner = [place[0] + SIDE * place[1], (begin + turn) * (P.k // 4)]
        tma_load(w, corner, full.index(at), codes.index(at * P.sides + SIDE))


@gluon.jit
def _copy(
    x: gl.tensor,
    w: gl.tensor,
    work: gl.tuple,
    ring: gl.tuple,
    WAITS: gl.constexpr,
    P: gl.constexpr,
) -> None:
    _, first, begin, steps = work
    _, tokens, full, free = ring
    _copy_codes(w, work, gl.to_tensor(0), ring, P)  # a longer prefetch slows the kernel before
    await_inputs(WAITS)
    for turn in range(steps):
        at = turn % P.stages
        if turn > 0:
            mbarrier.wait(free.index(at), (turn // P.stages & 1) ^ 1)
            _copy_codes(w, work, turn, ring, P)
        tma_load(x, [first, (begin + turn) * P.k], full.index(at), tokens.index(at))


@gluon.jit
def _first_chunk(
    tables: gl.tuple, turn: gl.tensor, steps: gl.tensor, ring: gl.tuple, P: gl.constexpr
) -> gl.tensor:
    codes, tokens, full, _ = ring
    KIND: gl.constexpr = tokens.dtype
    mbarrier.wait(full.index(turn % P.stages), turn // P.stages & 1, pred=turn < steps)
    return decode_chunk(_load_codes(codes, turn % P.stages, 0, P), tables[0], 0, KIND, P)


@gluon.jit
def _multiply(
    weights: gl.tuple, work: gl.tuple, ring: gl.tuple, M: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Each side's [ROWS, M] sums, for the tile's first M tokens."""
    place, _, begin, steps = work
    codes, tokens, _, free = ring
    KIND: gl.constexpr = tokens.dtype
    MMAS: gl.constexpr = P.k // CHUNK * P.sides
    totals = (gl.zeros([ROWS, M], gl.float32, accumulator_layout(M)),) * P.sides
    tables = load_tables(weights, place, begin, P)
    chunk = _first_chunk(tables, gl.to_tensor(0), steps, ring, P)
    for turn in range(steps):
        at, following = turn % P.stages, load_tables(weights, place, begin + turn + 1, P)
        words = ()  # type: tuple
        for MMA in gl.static_range(1, MMAS):
            words += (_load_codes(codes, at, MMA, P),)
        for MMA in gl.static_range(MMAS):
            if MMA > 0:
                own = tables[MMA % P.sides]
                chunk = decode_chunk(words[MMA - 1], own, MMA // P.sides, KIND, P)
            x = tokens.index(at).slice(0, M).slice(MMA // P.sides * CHUNK, CHUNK, dim=1)
            operand = gl.convert_layout(chunk, operand_layout(M), assert_trivial=True)
            started = warpgroup_mma(operand, x.permute((1, 0)), totals[0], is_async=True)
            totals = totals[1:] + (warpgroup_mma_wait(1, deps=[started]),)  # noqa: RUF005
        if M >= BUSY_TOKENS:
            chunk = _first_chunk(following, turn + 1, steps, ring, P)
        # ptxas loses track of the registers of an MMA that outlasts its turn of the loop.
        finished = warpgroup_mma_wait(0, deps=totals)
        totals, tables = (finished,) if P.sides == 1 else finished, following
        mbarrier.arrive(free.index(at))
        if M < BUSY_TOKENS:
            chunk = _first_chunk(following, turn + 1, steps, ring, P)
    return totals


@gluon.jit
def _finish(
    total: gl.tensor, operands: gl.tuple, work: gl.tuple, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    weights, bias = operands
    LAYOUT: gl.constexpr = total.type.layout
    lines = side_lines(work[0], SIDE, LAYOUT, P)
    total *= decoding.row_factors(weights, lines, P)
    if bias is not None:
        total += gl.where(work[2] == 0, gl.load(bias + lines).to(gl.float32), 0.0)[:, None]
    return total


@gluon.jit
def _store(result: gl.tensor, results: gl.tuple, SIDE: gl.constexpr, P: gl.constexpr) -> None:
    out, pairs, pair_weights, first, count, column, outputs = results
    M: gl.constexpr = result.shape[1]
    if pair_weights is not None:
        own = gl.arange(0, M, gl.SliceLayout(0, accumulator_layout(M)))
        gains = gl.load(pair_weights + first + own, own < count, 0.0, cache_modifier=".cg")
        result *= gains[None, :]
    result = result.to(out.dtype.element_ty)
    # Single values are slow to store, so where there is room they pass through shared memory.
    if P.sides == 2 and M >= 32 and result.dtype.primitive_bitwidth == 16:
        result = gl.convert_layout(result, BY_TOKEN)
    lanes = gl.arange(0, M, gl.SliceLayout(0, result.type.layout))
    targets = first + lanes
    if pair_weights is not None:
        targets = gl.load(pairs + targets, lanes < count, 0, cache_modifier=".cg")
    lines = out + targets.to(gl.int64) * (gl.num_programs(1) * outputs)
    columns = column + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))
    places = lines[None, :] + (gl.program_id(1) * outputs + columns)[:, None]
    gl.store(places, result, (lanes < count)[None, :] & (columns < outputs)[:, None])


@gluon.jit
def _run_tile(
    operands: gl.tuple,
    work: gl.tuple,
    results: gl.tuple,
    ring: gl.tuple,
    M: gl.constexpr,
    P: gl.constexpr,
) -> None:
    totals = _multiply(operands[0], work, ring, M, P)
    for SIDE in gl.static_range(P.sides // P.halves):
        result = _finish(totals[SIDE], operands, work, SIDE, P)
        if P.halves == 2:
            result = activate_gated(result, _finish(totals[1], operands, work, 1, P), P.activation)
        elif P.activation is not None:
            result = activate(result, P.activation)
        _store(result, results, SIDE, P)


@gluon.jit
def _compute(
    operands: gl.tuple, work: gl.tuple, results: gl.tuple, ring: gl.tuple, P: gl.constexpr
) -> None:
    """No `await_inputs` is needed: its stores follow the tokens' copy, which has waited."""
    if P.m >= 64 and results[4] <= P.m // 2:
        _run_tile(operands, work, results, ring, P.m // 2, P)
    else:
        _run_tile(operands, work, results, ring, P.m, P)


# As `fused._packed_dense`, or with `tiles`, as `fused._packed_experts` on rows that are `Sorted`.
#
# Grid: (row_tiles * tiles of outputs, splits). A down GEMM reads `tiles` at once: the gated one
# before it has waited for them.
@gluon.jit(do_not_specialize=["row_tiles", "tokens"])
def _packed_pipeline(
    x: gl.tensor,
    w: gl.tensor,
    weights: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    tiles: gl.tensor,
    pairs: gl.tensor,
    pair_weights: gl.tensor,
    row_tiles: gl.tensor,
    tokens: gl.tensor,
    outputs: gl.tensor,
    P: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    AWAITS_SORTING: gl.constexpr = tiles is not None and pair_weights is None
    tile, column = tile_order(row_tiles, outputs, P)
    await_inputs(OVERLAP and AWAITS_SORTING)
    if tiles is None:
        expert, first, count = 0, tile * P.m, tokens - tile * P.m
    else:
        expert = gl.load(tiles + 3 * tile, cache_modifier=".cg")
        first = gl.load(tiles + 3 * tile + 1, cache_modifier=".cg")
        count = gl.load(tiles + 3 * tile + 2, cache_modifier=".cg")
        if count <= 0:
            await_inputs(OVERLAP and not AWAITS_SORTING)
            return
    share = gl.cdiv(P.inputs, gl.num_programs(1) * P.k)
    begin = gl.program_id(1) * share
    steps = gl.maximum(gl.minimum(share, gl.cdiv(P.inputs, P.k) - begin), 1)  # further on lie zeros
    height = outputs * P.halves
    place = (
        expert * height + column,
        outputs if P.halves == 2 else ROWS,
        (expert + 1) * height - 1,
    )
    ring = (
        gl.allocate_shared_memory(gl.int16, [P.stages * P.sides, ROWS, P.k // 4], w.layout),
        gl.allocate_shared_memory(x.dtype, [P.stages, P.m, P.k], x.layout),
        barriers(P.stages, 1),  # full
        barriers(P.stages, 1),  # free
    )
    work = (place, first, begin, steps)
    results = (out, pairs, pair_weights, first, count, column, outputs)
    gl.warp_specialize(
        [
            (_compute, ((weights, bias), work, results, ring, P)),
            (_copy, (x, w, work, ring, gl.constexpr(OVERLAP and not AWAITS_SORTING), P)),
        ],
        [1],
        [COPY_REGISTERS],
    )


def pipelined_matmul(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    tiles: Tiles,
    activation: str | None,
    rows: Sorted | None = None,
) -> Tensor:
    """`out` is [tokens, splits, outputs], or with `rows`, [pairs, outputs]."""
    outputs = out.shape[-1]
    variant = _Variant(
        **vars(variant_of(weight, tiles, activation)),
        sides=tiles.n * halves(activation) // ROWS.value,
        stages=tiles.stages,
    )
    words = weight.values.view(torch.int16).flatten(0, -2)
    row_tiles = len(rows.tiles) if rows else cdiv(len(x), tiles.m)
    lists = (rows.tiles, rows.pairs, None if activation else rows.weights) if rows else (None,) * 3
    launch(
        _packed_pipeline,
        (row_tiles * cdiv(outputs, tiles.n), tiles.splits),
        describe(x, [tiles.m, tiles.k]),
        describe(words, [ROWS.value, tiles.k // 4]),
        *(decoding.tensors(weight), bias, out, *lists, row_tiles, len(x), outputs, variant),
        num_warps=4,
        maxnreg=128,  # so that two programs share an SM
    )
    return out
