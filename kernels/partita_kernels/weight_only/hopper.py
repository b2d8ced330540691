"""GEMMs with 4-bit weights on Hopper, in Triton's Gluon.

One warp has the copy engine fill a ring of buffers with codes and tokens. Four others decode 64
rows of weights in their registers, while the tensor cores multiply the rows before.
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
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import Matrix
from partita_kernels.weight_only import decoding
from partita_kernels.weight_only.decoding import CHUNK, RUN, assembly, scale_values
from partita_kernels.weight_only.sorting import Sorted
from partita_kernels.weight_only.tile import GemmVariant, variant_of
from partita_kernels.weight_only.tiling import PIPELINED_ROWS

_TO_BFLOAT16S, _TO_FLOAT16S = (
    gl.constexpr(f"cvt.rn.{to}x2.f32 $0, $2, $1;") for to in ("bf16", "f16")
)
ROWS = gl.constexpr(PIPELINED_ROWS)
# The four threads that share a row each fetch the scales of one chunk.
BY_CHUNK = gl.constexpr(
    gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)
BY_TOKEN = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
COPY_REGISTERS = gl.constexpr(24)
BUSY_TOKENS = gl.constexpr(128)  # from here on, the tensor cores and not the memory set the pace


@dataclass(frozen=True, kw_only=True)
class _Variant(GemmVariant):
    sides: int  # products for each chunk: the gate's and up's, or those of adjacent rows
    stages: int
    chunk_groups: int


@gluon.constexpr_function
def _sums(tokens: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 16])


@gluon.constexpr_function
def _operand(tokens: int) -> Any:
    return gl.DotOperandLayout(0, _sums(tokens), k_width=2)


@gluon.constexpr_function
def _word(bits: int) -> Any:
    return {8: gl.uint8, 16: gl.uint16, 32: gl.uint32}[bits]


@gluon.constexpr_function
def _boosted(wide_exponent: bool, boost: float) -> str:
    """Makes up for the bias of two FP8 exponents in 16-bit floats, and multiplies by `boost`."""
    name, bias, fraction_bits = ("bf16", 127, 7) if wide_exponent else ("f16", 15, 10)
    powers = (bias - 7, int(boost).bit_length() - 1)
    first, second = ((power + bias << fraction_bits) * 0x10001 for power in powers)
    return (
        f"{{ .reg .b32 t; mov.b32 t, {first}; mul.rn.{name}x2 $0, $1, t;"
        f"mov.b32 t, {second}; mul.rn.{name}x2 $0, $0, t; }}"
    )


@gluon.constexpr_function
def _shuffle(lane: int) -> str:
    return f"shfl.sync.idx.b32 $0, $1, {lane}, 0x1C03, -1;"


@gluon.jit
def _lines(place: gl.tuple, SIDE: gl.constexpr, LAYOUT: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """A side's rows, counted through all experts. Past the matrix they repeat its last."""
    first, apart, last = place
    lines = first + SIDE * apart + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(lines, last).to(gl.int64)


@gluon.jit
def _load_word(table: gl.tensor, lines: gl.tensor, step: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """[ROWS, 4]: each chunk's scales or zero points, as one word."""
    WORD: gl.constexpr = _word(table.dtype.element_ty.primitive_bitwidth * P.chunk_groups)
    WORDS: gl.constexpr = P.groups // P.chunk_groups
    chunks = gl.arange(0, 4, gl.SliceLayout(0, BY_CHUNK)) % (P.k // CHUNK)
    chunks += step * (P.k // CHUNK)
    words = gl.minimum(chunks // (P.group // CHUNK) if P.group > CHUNK else chunks, WORDS - 1)
    return gl.load(table.to(gl.pointer_type(WORD)) + (lines * WORDS)[:, None] + words[None, :])


@gluon.jit
def _load_tables(weights: gl.tuple, place: gl.tuple, step: gl.tensor, P: gl.constexpr) -> gl.tuple:
    found = ()  # type: tuple
    for SIDE in gl.static_range(P.sides):
        lines = _lines(place, SIDE, BY_CHUNK, P)
        scales = _load_word(weights[1], lines, step, P)
        found += ((scales, _load_word(weights[2], lines, step, P) if P.has_zeros else scales),)
    return found


@gluon.jit
def _pair(low: gl.tensor, high: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = _TO_BFLOAT16S if gl.bfloat16 == KIND else _TO_FLOAT16S
    return gl.inline_asm_elementwise(CODE, "=r,f,f", [low, high], gl.uint32, True, 1)


@gluon.jit
def _scale_pair(word: gl.tensor, J: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """The scales of run J % 2 and of the run two further on, in the halves of a word."""
    word = word.to(gl.uint32)
    if P.scales == "float":
        return word
    elif P.scales == "e8m0":
        low, high = scale_values(word & 255, P), scale_values(word >> 8, P)
        return _pair(low * P.boost, high * P.boost, KIND)
    else:
        WIDE: gl.constexpr = gl.bfloat16 == KIND
        bits = (word >> 8 * (J % 2) & 0x007F007F) << (4 if WIDE else 7)
        return gl.inline_asm_elementwise(
            _boosted(WIDE, P.boost), "=r,r", [bits], gl.uint32, True, 1
        )


@gluon.jit
def _of_chunk(
    pairs: gl.tensor, C: gl.constexpr, J: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """[ROWS, RUN], with the value for run J of chunk C in every column."""
    OWNER: gl.constexpr = C - C % (P.group // CHUNK) if P.group > CHUNK else C
    pairs = gl.inline_asm_elementwise(_shuffle(OWNER), "=r,r", [pairs], gl.uint32, True, 1)
    values = (pairs >> 16 * (J // 2 * (P.chunk_groups > 1))).to(gl.uint16).to(KIND, bitcast=True)
    values = gl.join(values, values)
    values = gl.join(values, values).permute((0, 3, 1, 2)).reshape((ROWS, RUN))
    return gl.convert_layout(values, _operand(P.m), assert_trivial=True)


@gluon.jit
def _decode_chunk(
    words: gl.tensor, tables: gl.tuple, C: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """As `decoding.decode_run`, for all four runs of the step's chunk C."""
    WIDE: gl.constexpr = gl.bfloat16 == KIND
    OFFSET: gl.constexpr = -128.0 if WIDE else -1024.0
    runs = ()  # type: tuple
    for J in gl.static_range(4):
        if P.has_zeros:
            zeros = tables[1].to(gl.uint32)
            zeros = _of_chunk(
                _pair(OFFSET - (zeros & 255), OFFSET - (zeros >> 8), KIND), C, J, KIND, P
            )
        else:
            zeros = gl.full(words.shape, OFFSET - P.middle, KIND, words.type.layout)
        operands = [words, _of_chunk(_scale_pair(tables[0], J, KIND, P), C, J, KIND, P), zeros]
        runs += (
            gl.inline_asm_elementwise(
                assembly(P.codes, WIDE, J), "=r,r,r,r", operands, zeros.dtype, True, 2
            ),
        )
    chunk = gl.join(gl.join(runs[0], runs[1]), gl.join(runs[2], runs[3])).permute((0, 3, 2, 1))
    return chunk.reshape((ROWS, CHUNK))


@gluon.jit
def _load_codes(
    codes: gl.tensor, at: gl.tensor, PRODUCT: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """[ROWS, RUN] words. A step's products go chunk by chunk, and within one side by side."""
    side = codes.index(at * P.sides + PRODUCT % P.sides)
    return side.slice(PRODUCT // P.sides * RUN, RUN, dim=1).load(_operand(P.m))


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
    _copy_codes(w, work, gl.to_tensor(0), ring, P)  # more would hold up the kernel before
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
    return _decode_chunk(_load_codes(codes, turn % P.stages, 0, P), tables[0], 0, KIND, P)


@gluon.jit
def _multiply(
    weights: gl.tuple, work: gl.tuple, ring: gl.tuple, M: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """Each side's [ROWS, M] sums, for the tile's first M tokens."""
    place, _, begin, steps = work
    codes, tokens, _, free = ring
    KIND: gl.constexpr = tokens.dtype
    PRODUCTS: gl.constexpr = P.k // CHUNK * P.sides
    totals = (gl.zeros([ROWS, M], gl.float32, _sums(M)),) * P.sides
    tables = _load_tables(weights, place, begin, P)
    chunk = _first_chunk(tables, gl.to_tensor(0), steps, ring, P)
    for turn in range(steps):
        at, following = turn % P.stages, _load_tables(weights, place, begin + turn + 1, P)
        words = ()  # type: tuple
        for PRODUCT in gl.static_range(1, PRODUCTS):
            words += (_load_codes(codes, at, PRODUCT, P),)
        for PRODUCT in gl.static_range(PRODUCTS):
            if PRODUCT > 0:
                own = tables[PRODUCT % P.sides]
                chunk = _decode_chunk(words[PRODUCT - 1], own, PRODUCT // P.sides, KIND, P)
            x = tokens.index(at).slice(0, M).slice(PRODUCT // P.sides * CHUNK, CHUNK, dim=1)
            operand = gl.convert_layout(chunk, _operand(M), assert_trivial=True)
            started = warpgroup_mma(operand, x.permute((1, 0)), totals[0], is_async=True)
            totals = totals[1:] + (warpgroup_mma_wait(1, deps=[started]),)  # noqa: RUF005
        if M >= BUSY_TOKENS:
            chunk = _first_chunk(following, turn + 1, steps, ring, P)
        # ptxas loses track of the registers of a product that outlasts its turn of the loop.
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
    lines = _lines(work[0], SIDE, LAYOUT, P)
    total *= decoding.row_factors(weights, lines, P)
    if bias is not None:
        total += gl.where(work[2] == 0, gl.load(bias + lines).to(gl.float32), 0.0)[:, None]
    return total


@gluon.jit
def _store(result: gl.tensor, results: gl.tuple, SIDE: gl.constexpr, P: gl.constexpr) -> None:
    out, pairs, pair_weights, first, count, column, outputs = results
    M: gl.constexpr = result.shape[1]
    if pair_weights is not None:
        own = gl.arange(0, M, gl.SliceLayout(0, _sums(M)))
        result *= gl.load(pair_weights + first + own, own < count, 0.0, cache_modifier=".cg")[
            None, :
        ]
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
            (
                _copy,
                (x, w, work, ring, gl.constexpr(OVERLAP and not AWAITS_SORTING), P),
            ),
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
    assert weight.packing
    outputs, group = out.shape[-1], weight.packing.group
    variant = _Variant(
        **vars(variant_of(weight, tiles, activation)),
        sides=tiles.n * halves(activation) // ROWS.value,
        stages=tiles.stages,
        chunk_groups=triton.cdiv(CHUNK.value, group) if group else 1,
    )
    words = weight.values.view(torch.int16).flatten(0, -2)
    row_tiles = len(rows.tiles) if rows else triton.cdiv(len(x), tiles.m)
    lists = (rows.tiles, rows.pairs, None if activation else rows.weights) if rows else (None,) * 3
    launch(
        _packed_pipeline,
        (row_tiles * triton.cdiv(outputs, tiles.n), tiles.splits),
        *(
            describe(x, [tiles.m, tiles.k]),
            describe(words, [ROWS.value, tiles.k // 4]),
        ),
        *(decoding.tensors(weight), bias, out, *lists, row_tiles, len(x), outputs, variant),
        num_warps=4,
        maxnreg=128,  # so that two programs share an SM
    )
    return out
