"""GEMMs with 4-bit weights on Hopper, in Triton's Gluon.

One warp has the copy engine fill a ring of buffers with codes and tokens. Each of the others
decodes 16 rows of weights in its registers, while the tensor cores multiply the rows that it decoded before.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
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
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import Matrix
from partita_kernels.weight_only import decoding
from partita_kernels.weight_only.decoding import CHUNK, RUN, assembly, scale_values
from partita_kernels.weight_only.sorting import Sorted
from partita_kernels.weight_only.tile import GemmVariant, variant_of

COPY_REGISTERS = gl.constexpr(24)
WORKING_REGISTERS = 72  # of a thread that multiplies, beside its sums and its codes


@dataclass(frozen=True, kw_only=True)
class _Variant(GemmVariant):
    rows: int  # of weights in one product: 16 for each warp
    sides: int  # products for each chunk: the gate's and up's, or those of adjacent rows
    stages: int
    chunk_groups: int


@gluon.constexpr_function
def _sums(rows: int, tokens: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, tokens, 16])


@gluon.constexpr_function
def _operand(rows: int, tokens: int) -> Any:
    return gl.DotOperandLayout(0, _sums(rows, tokens), k_width=2)


@gluon.constexpr_function
def _by_chunk(rows: int) -> Any:
    """For [rows, 4]. The four threads that share a row each fetch the scales of one chunk."""
    warps = [[16 << bit, 0] for bit in range((rows // 16).bit_length() - 1)]
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, warps, [], [rows, 4])


@gluon.constexpr_function
def _word(bits: int) -> Any:
    return {8: gl.uint8, 16: gl.uint16, 32: gl.uint32}[bits]


@gluon.constexpr_function
def _shuffle(lane: int) -> str:
    return f"shfl.sync.idx.b32 $0, $1, {lane}, 0x1C03, -1;"


@gluon.jit
def _lines(place: gl.tuple, SIDE: gl.constexpr, LAYOUT: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """A side's rows, counted through all experts. Past the matrix they repeat its last."""
    first, apart, last = place
    lines = first + SIDE * apart + gl.arange(0, P.rows, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(lines, last).to(gl.int64)


@gluon.jit
def _load_word(table: gl.tensor, lines: gl.tensor, step: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """[P.rows, 4]: each chunk's scales or zero points, as one word."""
    WORD: gl.constexpr = _word(table.dtype.element_ty.primitive_bitwidth * P.chunk_groups)
    WORDS: gl.constexpr = P.groups // P.chunk_groups
    chunks = gl.arange(0, 4, gl.SliceLayout(0, _by_chunk(P.rows))) % (P.k // CHUNK)
    chunks += step * (P.k // CHUNK)
    words = gl.minimum(chunks // (P.group // CHUNK) if P.group > CHUNK else chunks, WORDS - 1)
    return gl.load(table.to(gl.pointer_type(WORD)) + (lines * WORDS)[:, None] + words[None, :])


@gluon.jit
def _load_tables(weights: gl.tuple, place: gl.tuple, step: gl.tensor, P: gl.constexpr) -> gl.tuple:
    found = ()  # type: tuple
    for SIDE in gl.static_range(P.sides):
        lines = _lines(place, SIDE, _by_chunk(P.rows), P)
        scales = _load_word(weights[1], lines, step, P)
        found += ((scales, _load_word(weights[2], lines, step, P) if P.has_zeros else scales),)
    return found


@gluon.jit
def _of_chunk(values: gl.tensor, C: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[rows, RUN], with column C of `values` in every column."""
    values = gl.join(values, values)
    values = gl.join(values, values).permute((0, 3, 1, 2)).reshape((values.shape[0], RUN))
    values = gl.convert_layout(values, LAYOUT, assert_trivial=True)
    return gl.inline_asm_elementwise(_shuffle(C), "=r,r", [values], values.dtype, True, 2)


@gluon.jit
def _decode_chunk(
    words: gl.tensor, tables: gl.tuple, C: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """As `decoding.decode_run`, for all four runs of the step's chunk C."""
    LAYOUT: gl.constexpr = words.type.layout
    WIDE: gl.constexpr = gl.bfloat16 == KIND
    OWNER: gl.constexpr = C - C % (P.group // CHUNK) if P.group > CHUNK else C
    runs = ()  # type: tuple
    for J in gl.static_range(4):
        scales, zeros = tables[0].to(gl.uint32), tables[1].to(gl.uint32)
        if P.scales == "float":
            scales = (scales >> 16 * (J * P.chunk_groups // 4)).to(gl.uint16).to(KIND, bitcast=True)
        else:
            scales = scale_values(scales >> 8 * (J * P.chunk_groups // 4) & 255, P)
            scales = (scales * P.boost).to(KIND)
        if P.has_zeros:
            zeros = (zeros >> 8 * (J * P.chunk_groups // 4) & 255).to(gl.float32)
            zeros = _of_chunk((-zeros - (128 if WIDE else 1024)).to(KIND), OWNER, LAYOUT)
        else:
            zeros = gl.full(words.shape, -P.middle - (128 if WIDE else 1024), KIND, LAYOUT)
        operands = [words, _of_chunk(scales, OWNER, LAYOUT), zeros]
        runs += (
            gl.inline_asm_elementwise(
                assembly(P.codes, WIDE, J), "=r,r,r,r", operands, zeros.dtype, True, 2
            ),
        )
    chunk = gl.join(gl.join(runs[0], runs[1]), gl.join(runs[2], runs[3])).permute((0, 3, 2, 1))
    return gl.convert_layout(chunk.reshape((P.rows, CHUNK)), LAYOUT, assert_trivial=True)


@gluon.jit
def _copy_codes(
    w: gl.tensor, work: gl.tuple, turn: gl.tensor, ring: gl.tuple, P: gl.constexpr
) -> None:
    place, begin, at = work[0], work[2], turn % P.stages
    codes, _, full, _ = ring
    mbarrier.expect(full.index(at), P.sides * P.rows * P.k // 2 + 2 * P.m * P.k)
    for SIDE in gl.static_range(P.sides):
        corner = [place[0] + SIDE * place[1], (begin + turn) * (P.k // 4)]
        tma_load(w, corner, full.index(at), codes.index(at * P.sides + SIDE))


@gluon.jit
def _copy(
    x: gl.tensor, w: gl.tensor, work: gl.tuple, ring: gl.tuple, WAITS: gl.constexpr, P: gl.constexpr
) -> None:
    _, first, begin, steps = work
    _, tokens, full, free = ring
    for turn in range(gl.minimum(P.stages, steps)):
        _copy_codes(w, work, turn, ring, P)
    await_inputs(WAITS)
    for turn in range(steps):
        at = turn % P.stages
        if turn >= P.stages:
            mbarrier.wait(free.index(at), (turn // P.stages & 1) ^ 1)
            _copy_codes(w, work, turn, ring, P)
        tma_load(x, [first, (begin + turn) * P.k], full.index(at), tokens.index(at))


@gluon.jit
def _multiply(
    weights: gl.tuple, work: gl.tuple, ring: gl.tuple, M: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Each side's [P.rows, M] sums, for the tile's first M tokens."""
    place, _, begin, steps = work
    codes, tokens, full, free = ring
    KIND: gl.constexpr = tokens.dtype
    totals = (gl.zeros([P.rows, M], gl.float32, _sums(P.rows, M)),) * P.sides
    following = _load_tables(weights, place, begin, P)
    # If the loop could be skipped, ptxas would wait for each product.
    for turn in range(gl.maximum(steps, 1)):
        at, tables = turn % P.stages, following
        following = _load_tables(weights, place, begin + turn + 1, P)
        mbarrier.wait(full.index(at), turn // P.stages & 1)
        words = ()  # type: tuple
        for AT in gl.static_range(P.k // CHUNK * P.sides):
            side = codes.index(at * P.sides + AT % P.sides)
            words += (side.slice(AT // P.sides * RUN, RUN, dim=1).load(_operand(P.rows, M)),)
        for C in gl.static_range(P.k // CHUNK):
            own = tokens.index(at).slice(0, M).slice(C * CHUNK, CHUNK, dim=1).permute((1, 0))
            updated = ()  # type: tuple
            for SIDE in gl.static_range(P.sides):
                chunk = _decode_chunk(words[C * P.sides + SIDE], tables[SIDE], C, KIND, P)
                started = warpgroup_mma(chunk, own, totals[SIDE], is_async=True)
                updated += (warpgroup_mma_wait(1, deps=[started]),)
                if C + SIDE == 0:  # the step before has been read
                    mbarrier.arrive(free.index((turn + P.stages - 1) % P.stages), pred=turn > 0)
            totals = updated
    finished = ()  # type: tuple
    for SIDE in gl.static_range(P.sides):
        finished += (warpgroup_mma_wait(0, deps=[totals[SIDE]]),)
    return finished


@gluon.jit
def _finish(
    total: gl.tensor, operands: gl.tuple, work: gl.tuple, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    weights, bias = operands
    LAYOUT: gl.constexpr = total.type.layout
    lines = _lines(work[0], SIDE, LAYOUT, P)
    total *= decoding.row_factors(weights, lines, P)
    if bias is not None:
        total += gl.where(work[2] == 0, gl.load(bias + lines).to(gl.float32), 0.0)[:, None]
    return total


@gluon.jit
def _store(result: gl.tensor, results: gl.tuple, SIDE: gl.constexpr, P: gl.constexpr) -> None:
    out, pairs, pair_weights, first, count, column, outputs = results
    lanes = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    targets = first + lanes
    if pair_weights is not None:
        result *= gl.load(pair_weights + targets, lanes < count, 0.0, cache_modifier=".cg")[None, :]
        targets = gl.load(pairs + targets, lanes < count, 0, cache_modifier=".cg")
    lines = out + targets.to(gl.int64) * (gl.num_programs(1) * outputs)
    columns = column + SIDE * P.rows + gl.arange(0, P.rows, gl.SliceLayout(1, result.type.layout))
    places = lines[None, :] + (gl.program_id(1) * outputs + columns)[:, None]
    inside = (lanes < count)[None, :] & (columns < outputs)[:, None]
    gl.store(places, result.to(out.dtype.element_ty), inside)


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
    """It stores only what came of the copied tokens, so it need not wait for the launch before."""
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
    apart = outputs if P.halves == 2 else P.rows
    place = (expert * height + column, apart, (expert + 1) * height - 1)
    ring = (
        gl.allocate_shared_memory(gl.int16, [P.stages * P.sides, P.rows, P.k // 4], w.layout),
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


def _registers(variant: _Variant, warps: int) -> int:
    """A thread's at the launch: few enough for as many programs as an SM can otherwise hold."""
    stage = variant.k * (variant.sides * variant.rows // 2 + 2 * variant.m)
    needed = variant.sides * (variant.m // 2 + variant.k // 16) + WORKING_REGISTERS
    groups = warps // 4
    by_registers = 512 // (groups * needed + COPY_REGISTERS.value)
    programs = min(by_registers, current_gpu().shared_bytes // (variant.stages * stage + 1024))
    return min(512 // (max(1, programs) * (groups + 1)), 128 if groups == 1 else 168) // 8 * 8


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
    assert weight.packing
    outputs, group, side_rows = out.shape[-1], weight.packing.group, 16 * tiles.warps
    variant = _Variant(
        **vars(variant_of(weight, tiles, activation)),
        rows=side_rows,
        sides=tiles.n * halves(activation) // side_rows,
        stages=tiles.stages,
        chunk_groups=triton.cdiv(CHUNK.value, group) if group else 1,
    )
    words = weight.values.view(torch.int16).flatten(0, -2)
    row_tiles = len(rows.tiles) if rows else triton.cdiv(len(x), tiles.m)
    lists = (rows.tiles, rows.pairs, None if activation else rows.weights) if rows else (None,) * 3
    launch(
        _packed_pipeline,
        (row_tiles * triton.cdiv(outputs, tiles.n), tiles.splits),
        *(describe(x, [tiles.m, tiles.k]), describe(words, [side_rows, tiles.k // 4])),
        *(decoding.tensors(weight), bias, out, *lists, row_tiles, len(x), outputs, variant),
        num_warps=tiles.warps,
        maxnreg=_registers(variant, tiles.warps),
    )
    return out
