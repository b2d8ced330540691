"""The pipelined GEMM. One warp copies weights into a ring of buffers, and two bring the tokens.

Two groups of four warps take 64 tokens each. While one scales a block's sums, the other has the
tensor cores.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.activation_quant.fused import SMALLEST_AMAX
from partita_kernels.gemm.choice import sharing_teams
from partita_kernels.gemm.grouping import Grouping, group_pairs
from partita_kernels.gemm.hopper import handover, units
from partita_kernels.gemm.hopper.gating import gated
from partita_kernels.gemm.hopper.units import BLOCK, ROWS, STAGES, Variant
from partita_kernels.gluon import FLAT, async_load, barriers, describe, tma_load
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import GROUP, Activations, Matrix, cdiv, next_power_of_2

HALF = gl.constexpr(64)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SUMS.value))


@gluon.constexpr_function
def _memory_layout(bits: int, warps: int) -> Any:
    return gl.BlockedLayout([1, 128 // bits], [32 // bits, bits], [warps, 1], [1, 0])


@gluon.jit
def _copy_weights(
    work: gl.tuple, w: gl.tensor, w_scales: gl.tensor, ring: gl.tuple, V: gl.constexpr
) -> None:
    _, _, tiles, scales, full, free = ring
    DEPTH: gl.constexpr = V.inputs // BLOCK
    APART: gl.constexpr = BLOCK if V.activation is None else V.outputs
    # Experts often wait for memory, which serves two adjacent steps faster together.
    RUN: gl.constexpr = 2 - DEPTH % 2 if V.experts > 0 else 1
    only = gl.arange(0, 1, units.in_each_warp(1, 1))
    unit, turn, step = units.first_unit(work, V), 0, 0
    while unit < work[0]:
        expert, _place, _first, _count, column = units.locate(unit, work, V)
        line = expert * (2 * BLOCK * V.columns) + column
        begin, end = units.steps_of(unit, work, V)
        for k in range(begin, end, RUN):
            at = step % STAGES
            for ahead in gl.static_range(RUN):
                mbarrier.wait(free.index(at + ahead), (step // STAGES & 1) ^ 1)
                mbarrier.expect(full.index(at + ahead), 2 * BLOCK * BLOCK)
            for side in gl.static_range(2):
                for ahead in gl.static_range(RUN):
                    corner = [line + side * APART, (k + ahead) * tiles.shape[2]]
                    tile = tiles.index(2 * (at + ahead) + side)
                    tma_load(w, corner, full.index(at + ahead), tile)
            for ahead in gl.static_range(RUN * V.blocked):
                for side in gl.static_range(2):
                    source = w_scales + (line + side * APART) // BLOCK * DEPTH + k + ahead
                    target = scales.index(2 * (at + ahead) + side)
                    async_load(target, source + only)
                async_copy.mbarrier_arrive(full.index(at + ahead), increment_count=False)
            step += RUN
        if V.claims:  # as late as can be, so that all programs end together
            units.claim(turn, work)
        unit, turn = units.unit_after(unit, turn, work, V), turn + 1


@gluon.jit
def _copy_tokens(
    work: gl.tuple,
    x: gl.tensor,
    x_scales: gl.tensor,
    ring: gl.tuple,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    tiles, scales, _, _, full, free = ring
    DEPTH: gl.constexpr = V.inputs // BLOCK
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, _memory_layout(8, 2)))
    channels = gl.arange(0, BLOCK, gl.SliceLayout(0, _memory_layout(8, 2)))
    scale_lanes = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [2], [0]))
    await_inputs(OVERLAP and not V.claims)
    unit, turn, step = units.first_unit(work, V), 0, 0
    while unit < work[0]:
        where = units.locate(unit, work, V)
        rows, scale_rows, count = where[2] + lanes, where[2] + scale_lanes, where[3]
        if V.experts > 0 and V.activation is not None:
            rows = units.pairs_at(lanes, where, work) // V.choices
            scale_rows = units.pairs_at(scale_lanes, where, work) // V.choices
        if V.claims:
            units.await_rows(where, work, V)
        if V.experts > 0:
            codes = (x + rows.to(gl.int64) * V.inputs)[:, None] + channels[None, :]
        begin, end = units.steps_of(unit, work, V)
        for k in range(begin, end):
            at = step % STAGES
            mbarrier.wait(free.index(at), (step // STAGES & 1) ^ 1)
            if V.experts > 0:
                async_load(tiles.index(at), codes + k * BLOCK, (lanes < count)[:, None], ".cg")
            else:
                mbarrier.expect(full.index(at), ROWS * BLOCK)
                tma_load(x, [where[2], k * tiles.shape[2]], full.index(at), tiles.index(at))
            if V.blocked:
                source = x_scales + scale_rows * DEPTH + k
                async_load(scales.index(at), source, scale_lanes < count)
            async_copy.mbarrier_arrive(full.index(at), increment_count=False)
            step += 1
        unit, turn = units.unit_after(unit, turn, work, V), turn + 1


@gluon.jit
def _block_matmul(tokens: gl.tensor, weights: gl.tensor) -> gl.tensor:
    unread = gl.zeros([HALF, BLOCK], gl.float32, SUMS)
    sums = warpgroup_mma(tokens, weights.permute((1, 0)), unread, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=[sums])


@gluon.jit
def _sum_blocks(steps: gl.tuple, ring: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    tokens, token_scales, weights, weight_scales, full, free = ring
    left = gl.zeros([HALF, BLOCK], gl.float32, SUMS)
    right = left
    for step in range(steps[0], steps[1]):
        at = step % STAGES
        mbarrier.wait(full.index(at), step // STAGES & 1)
        own = tokens.index(at).slice(FIRST, HALF)
        by_token = token_scales.index(at).slice(FIRST, HALF).load(BY_ROW)
        left_scales = by_token * weight_scales.index(2 * at).load(BY_ROW)
        right_scales = by_token * weight_scales.index(2 * at + 1).load(BY_ROW)
        left += _block_matmul(own, weights.index(2 * at)) * left_scales[:, None]
        sums = _block_matmul(own, weights.index(2 * at + 1))
        mbarrier.arrive(free.index(at))
        right += sums * right_scales[:, None]
    return left, right


@gluon.jit
def _sum_channels(steps: gl.tuple, ring: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """The scales come after the loop, so the tensor cores accumulate every step themselves."""
    tokens, _, weights, _, full, free = ring
    KIND: gl.constexpr = gl.int32 if tokens.dtype == gl.int8 else gl.float32
    SHAPE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, tokens.shape[2] // 4])
    left = gl.zeros([HALF, BLOCK], KIND, SHAPE)
    right = left
    for step in range(steps[0], steps[1]):
        at = step % STAGES
        mbarrier.wait(full.index(at), step // STAGES & 1)
        own = tokens.index(at).slice(FIRST, HALF)
        first = warpgroup_mma(own, weights.index(2 * at).permute((1, 0)), left, is_async=True)
        second = warpgroup_mma(own, weights.index(2 * at + 1).permute((1, 0)), right, is_async=True)
        left, right = warpgroup_mma_wait(0, deps=[first, second])
        mbarrier.arrive(free.index(at))
    left, right = gl.convert_layout(left, SUMS), gl.convert_layout(right, SUMS)
    return left.to(gl.float32), right.to(gl.float32)


@gluon.jit
def _scaled(
    sums: gl.tuple,
    where: gl.tuple,
    work: gl.tuple,
    scales: gl.tuple,
    FIRST: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    x_scales, w_scales, pair_weights = scales
    expert, _, first, count, column = where
    APART: gl.constexpr = BLOCK if V.activation is None else V.outputs
    lanes = FIRST + gl.arange(0, HALF, BY_ROW)
    rows = first + lanes
    if V.experts > 0 and V.activation is not None:
        rows = units.pairs_at(lanes, where, work) // V.choices
    by_token = gl.load(x_scales + rows, lanes < count, 0.0, cache_modifier=".cg")
    if V.experts > 0 and V.activation is None:
        by_token *= gl.load(pair_weights + units.pairs_at(lanes, where, work), lanes < count, 0.0)
    columns = column + gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS))
    w_scales += expert * (2 * BLOCK * V.columns) + columns
    left = gl.load(w_scales, columns < V.outputs, 0.0)[None, :]
    right = gl.load(w_scales + APART, columns + APART % V.outputs < V.outputs, 0.0)[None, :]
    return sums[0] * by_token[:, None] * left, sums[1] * by_token[:, None] * right


@gluon.jit
def _store(lines: gl.tensor, values: gl.tensor, live: gl.tensor, room: gl.tensor) -> None:
    """`room` is the outputs from here on, where a tile may pass their end."""
    LAYOUT: gl.constexpr = lines.type.layout.parent
    values = gl.convert_layout(values.to(lines.dtype.element_ty), LAYOUT)
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))
    inside = live[:, None] if room is None else live[:, None] & (columns < room)[None, :]
    gl.store(lines[:, None] + columns[None, :], values, inside)


@gluon.jit
def _store_unit(
    sums: gl.tuple,
    where: gl.tuple,
    targets: gl.tuple,
    work: gl.tuple,
    results: gl.tuple,
    FIRST: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """`targets` holds the rows of `out`, and the pairs whose weights go into `out_scales`."""
    left, right = sums
    rows, pairs = targets
    out, out_scales, pair_weights = results[:3]
    expert, _, first, count, column = where
    lanes = FIRST + gl.arange(0, HALF, rows.type.layout)
    scale_lanes = FIRST + gl.arange(0, HALF, BY_ROW)
    lines = out + column + rows.to(gl.int64) * V.outputs
    if V.activation is None:
        RAGGED: gl.constexpr = V.outputs % (2 * BLOCK) > 0
        _store(lines, left, lanes < count, V.outputs - column if RAGGED else None)
        _store(lines + BLOCK, right, lanes < count, V.outputs - column - BLOCK if RAGGED else None)
    elif out_scales is None:
        _store(lines, gated(left, right, V.activation), lanes < count, None)
    else:
        gains = gl.load(pair_weights + pairs, scale_lanes < count, 0.0) if V.experts > 0 else 1.0
        inner = gated(left, right, V.activation)
        scales = gl.maximum(gl.max(gl.abs(inner), 1), SMALLEST_AMAX) / 448.0
        _store(lines, inner * (1.0 / scales)[:, None], lanes < count, None)
        places = (first + scale_lanes) * V.columns + column // BLOCK
        gl.store(out_scales + places, scales * gains, scale_lanes < count)
        if V.experts > 0:
            units.announce_rows(gl.minimum(count - FIRST, HALF), expert, work)


@gluon.jit
def _run_unit(
    unit: gl.tensor,
    where: gl.tuple,
    steps: gl.tuple,
    work: gl.tuple,
    results: gl.tuple,
    ring: gl.tuple,
    FIRST: gl.constexpr,
    V: gl.constexpr,
) -> None:
    out, out_scales, pair_weights, x_scales, w_scales, handed, flags = results
    STORED: gl.constexpr = _memory_layout(out.dtype.element_ty.primitive_bitwidth, 4)
    lanes = FIRST + gl.arange(0, HALF, gl.SliceLayout(1, STORED))
    pairs, rows = FIRST + gl.arange(0, HALF, BY_ROW), where[2] + lanes
    if V.experts > 0 and out_scales is not None:
        pairs = units.pairs_at(pairs, where, work)
    elif V.experts > 0 and V.activation is None:
        rows = units.pairs_at(lanes, where, work)
    sums = _sum_blocks(steps, ring, FIRST) if V.blocked else _sum_channels(steps, ring, FIRST)
    if not V.blocked and w_scales is not None:
        sums = _scaled(sums, where, work, (x_scales, w_scales, pair_weights), FIRST, V)
    if not V.shares:
        _store_unit(sums, where, (rows, pairs), work, results, FIRST, V)
    elif units.steps_of(unit, work, V)[1] < V.inputs // BLOCK:
        handover.give(sums, (handed, flags), FIRST // HALF)
    else:
        whole = handover.take(sums, unit, work, (handed, flags), FIRST // HALF, V)
        _store_unit(whole, where, (rows, pairs), work, results, FIRST, V)


@gluon.jit
def _multiply(
    work: gl.tuple, results: gl.tuple, ring: gl.tuple, FIRST: gl.constexpr, V: gl.constexpr
) -> None:
    """No `await_inputs` is needed: its stores follow the tokens' copy, which has waited."""
    unit, turn, step = units.first_unit(work, V), 0, 0
    while unit < work[0]:
        begin, end = units.steps_of(unit, work, V)
        where, steps = units.locate(unit, work, V), (step, step + end - begin)
        if where[3] > FIRST:
            _run_unit(unit, where, steps, work, results, ring, FIRST, V)
        else:
            for passed in range(steps[0], steps[1]):
                mbarrier.wait(ring[4].index(passed % STAGES), passed // STAGES & 1)
                mbarrier.arrive(ring[5].index(passed % STAGES))
        unit, turn, step = units.unit_after(unit, turn, work, V), turn + 1, steps[1]


# out = x @ w.T, gated or not. With experts, rows are gathered and scattered as in `moe/fused.py`.
#
#   x, out         contiguous
#   w              whole blocks of inputs; of outputs too, unless dense, ungated and not `blocked`
#   out_scales     between the two GEMMs of an MLP: `out` is then codes, and the weights of any
#                  pairs are folded into their scales
#   handed, flags  as in `handover.py`, if teams share the steps
#   progress       [1 + experts], zero at first: the units claimed, and each expert's stored blocks
#
# Grid: at most one program for each SM.
@gluon.jit(do_not_specialize=["tokens"])
def _blocks(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    counts: gl.tensor,
    members: gl.tensor,
    pair_weights: gl.tensor,
    progress: gl.tensor,
    handed: gl.tensor,
    flags: gl.tensor,
    tokens: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    ring = (
        gl.allocate_shared_memory(w.dtype, [STAGES, ROWS, w.block_shape[1]], w.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], FLAT),
        gl.allocate_shared_memory(w.dtype, [2 * STAGES, BLOCK, w.block_shape[1]], w.layout),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, 1], FLAT),
        # Full: the copy engine, and each copying thread.
        barriers(STAGES, 1 + (V.experts == 0) + (2 + V.blocked) * 32),
        barriers(STAGES, 2),  # free
    )
    # Experts are grouped just before their first GEMM. The second may read that at once.
    await_inputs(OVERLAP and V.experts > 0 and not V.claims)
    total, ends, claims = units.survey(tokens, counts, V)
    work = (total, tokens, ends, members, progress, claims)
    results = (out, out_scales, pair_weights, x_scales, w_scales, handed, flags)
    gl.warp_specialize(
        [
            (_multiply, (work, results, ring, gl.constexpr(0), V)),
            (_multiply, (work, results, ring, HALF, V)),
            (_copy_tokens, (work, x, x_scales, ring, V, OVERLAP)),
            (_copy_weights, (work, w, w_scales, ring, V)),
        ],
        [4, 2, 1],
        [224, 56, 56],
    )
    await_inputs(OVERLAP and V.claims)


def _launch(
    x: Activations,
    weight: Matrix,
    activation: str | None,
    out: tuple[Tensor, Tensor | None],
    grouping: Grouping | None = None,
    links: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """`links` holds the pairs' weights and the progress."""
    blocked = weight.encoding == "fp8_group"
    codes, (height, inputs) = x.operand(weight.encoding), weight.values.shape[-2:]
    assert codes.is_contiguous() and weight.values.is_contiguous()
    experts, columns = len(weight.values) if grouping else 0, cdiv(height, 2 * GROUP)
    tokens, choices = grouping.ids.shape if grouping else (len(codes), 1)
    tiles = grouping.row_tiles(experts, ROWS.value) if grouping else cdiv(tokens, ROWS.value)
    teams = 0 if grouping else sharing_teams(tokens, weight)
    programs = teams * tiles or min(tiles * columns, current_gpu().sms)
    room: tuple[Tensor | None, Tensor | None] = (None, None)
    if teams:
        handed = codes.new_empty(programs, ROWS.value, 2 * GROUP, dtype=torch.float32)
        room = handed, codes.new_empty(programs, 2, dtype=torch.int64)
    variant = Variant(
        *(inputs * codes.itemsize, out[0].shape[1], columns, activation),
        *(experts, max(32, next_power_of_2(experts)), choices),
        blocked=blocked,
        claims=blocked and experts > 0 and not activation,
        shares=teams > 0,
    )
    tile = [GROUP, GROUP // codes.itemsize]
    rows = describe(weight.values.view(-1, inputs), tile)
    lists = grouping[1:] if grouping else (None, None)
    inputs_and_scales = (codes if grouping else describe(codes, tile), x.scales)
    tensors = (*inputs_and_scales, rows, weight.scales, *out, *lists, *links, *room)
    launch(_blocks, (programs,), *tensors, tokens, variant, num_warps=4)


def dense_matmul(x: Activations, weight: Matrix, activation: str | None) -> Tensor:
    outputs = len(weight.values) // (2 if activation else 1)
    out = weight.values.new_empty(x.tokens, outputs, dtype=weight.dtype)
    _launch(x, weight, activation, (out, None))
    return out


def dense_codes(x: Activations, weight: Matrix, activation: str) -> Activations:
    """A gated GEMM in fp8_block, quantised for the next."""
    codes = weight.values.new_empty(x.tokens, len(weight.values) // 2)
    out = codes, codes.new_empty(len(codes), codes.shape[1] // GROUP, dtype=torch.float32)
    _launch(x, weight, activation, out)
    return Activations(None, *out)


def expert_matmul(
    x: Activations,
    weight: Matrix,
    grouping: Grouping,
    activation: str | None,
    pair_weights: Tensor | None = None,
    zeroed: bool = False,
) -> Tensor:
    """As in `moe/fused.py`, for weights with a scale for each output."""
    ids, outputs = grouping.ids, weight.values.shape[1] // (2 if activation else 1)
    out = (ids.new_zeros if zeroed else ids.new_empty)((ids.numel(), outputs), dtype=weight.dtype)
    _launch(x, weight, activation, (out, None), grouping, (pair_weights, None))
    return out


def expert_matmuls(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool,
) -> Tensor:
    """[pairs, hidden]. The two launches overlap, so all their memory is taken before the first."""
    assert x.scales is not None
    (experts, hidden, width), pairs = down.values.shape, ids.numel()
    out = (ids.new_zeros if has_gaps else ids.new_empty)((pairs, hidden), dtype=down.dtype)
    inner = down.values.new_empty(pairs, width), x.scales.new_empty(pairs, width // GROUP)
    progress = ids.new_empty(1 + experts)
    grouping, links = group_pairs(ids, experts, progress), (weights, progress)
    _launch(x, gate_up, activation, inner, grouping, links)
    _launch(Activations(None, *inner), down, None, (out, None), grouping, links)
    return out
