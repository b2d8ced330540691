"""A dense GEMM of a few tokens, where reading the weights is all that takes time.

Every program has an SM and an equal share of the weights. It fills its shared memory with them
while the kernel before it still runs, so memory hardly idles from one GEMM to the next.
"""

from dataclasses import dataclass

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

from partita_kernels.gemm.choice import STREAM_BYTES, STREAM_ROWS, Stream
from partita_kernels.gemm.hopper.gating import gated
from partita_kernels.gemm.hopper.units import BLOCK, in_each_warp
from partita_kernels.gluon import FLAT, async_load, barriers, describe, tma_load
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_cycles, await_inputs, clock, launch
from partita_kernels.operands import Activations, Matrix, cdiv, next_power_of_2

ROWS, BYTES = gl.constexpr(STREAM_ROWS), gl.constexpr(STREAM_BYTES)
MOST_STAGES = 12
RUN = 2  # memory serves adjacent steps faster together


@dataclass(frozen=True)
class _Variant:
    tokens: int  # padded
    outputs: int
    depth: int  # steps through all the inputs
    share: int  # of those, in a split
    splits: int
    groups: int  # of four warps, with ROWS outputs each
    halves: int
    activation: str | None
    blocked: bool  # fp8_block
    stages: int
    run: int
    registers: int  # of a thread that multiplies


@gluon.jit
def _steps(V: gl.constexpr) -> gl.tuple:
    """This split's first step, and how many it has."""
    first = gl.program_id(1) * V.share
    return first, gl.minimum(V.share, V.depth - first)


@gluon.jit
def _first_row(GROUP: gl.constexpr, HALF: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """The last program's spare groups repeat the last tile."""
    row = (gl.program_id(0) * V.groups + GROUP) * ROWS
    return gl.minimum(row, V.outputs - ROWS) + HALF * V.outputs


@gluon.jit
def _copy_weights(
    w: gl.tensor, w_scales: gl.tensor, step_cycles: gl.tensor, ring: gl.tuple, V: gl.constexpr
) -> None:
    _, _, tiles, scales, full, free = ring
    TILES: gl.constexpr = V.groups * V.halves
    start, only = clock(), gl.arange(0, 1, in_each_warp(1, 1))
    first, count = _steps(V)
    for step in range(0, count, V.run):
        at = step % V.stages
        if step < V.stages:  # at the memory's pace, as in `vector.py`
            await_cycles(start, step * step_cycles)
        for ahead in gl.static_range(V.run):
            mbarrier.wait(free.index(at + ahead), (step // V.stages & 1) ^ 1)
            mbarrier.expect(full.index(at + ahead), TILES * ROWS * BYTES)
        for tile in gl.static_range(TILES):
            row = _first_row(tile // V.halves, tile % V.halves, V)
            for ahead in gl.static_range(V.run):
                corner = [row, (first + step + ahead) * tiles.shape[2]]
                tma_load(
                    w, corner, full.index(at + ahead), tiles.index((at + ahead) * TILES + tile)
                )
        for ahead in gl.static_range(V.run * V.blocked):
            for tile in gl.static_range(TILES):
                block = _first_row(tile // V.halves, tile % V.halves, V) // BLOCK
                source = w_scales + block * V.depth + first + step + ahead
                async_load(scales.index((at + ahead) * TILES + tile), source + only)
            async_copy.mbarrier_arrive(full.index(at + ahead), increment_count=False)


@gluon.jit
def _copy_tokens(
    x: gl.tensor,
    x_scales: gl.tensor,
    tokens: gl.tensor,
    ring: gl.tuple,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    tiles, scales, _, _, full, free = ring
    lanes = gl.arange(0, V.tokens, gl.BlockedLayout([1], [32], [1], [0]))
    first, count = _steps(V)
    await_inputs(OVERLAP)
    for step in range(count):
        at = step % V.stages
        mbarrier.wait(free.index(at), (step // V.stages & 1) ^ 1)
        mbarrier.expect(full.index(at), V.tokens * BYTES)
        tma_load(x, [0, (first + step) * tiles.shape[2]], full.index(at), tiles.index(at))
        if V.blocked:
            async_load(scales.index(at), x_scales + lanes * V.depth + first + step, lanes < tokens)
            async_copy.mbarrier_arrive(full.index(at), increment_count=False)


@gluon.jit
def _add_step(
    total: gl.tensor, at: gl.tensor, ring: gl.tuple, TILE: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    tokens, token_scales, weights, weight_scales, _, _ = ring
    tile = at * (V.groups * V.halves) + TILE
    operands = weights.index(tile), tokens.index(at).permute((1, 0))
    if V.blocked:
        BY_TOKEN: gl.constexpr = gl.SliceLayout(0, total.type.layout)
        sums = warpgroup_mma(*operands, gl.zeros_like(total), use_acc=False, is_async=True)
        scales = token_scales.index(at).load(BY_TOKEN) * weight_scales.index(tile).load(BY_TOKEN)
        return total + warpgroup_mma_wait(0, deps=[sums]) * scales[None, :]
    else:
        return warpgroup_mma_wait(0, deps=[warpgroup_mma(*operands, total, is_async=True)])


@gluon.jit
def _multiply(results: gl.tuple, ring: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    """No `await_inputs` is needed: its stores follow the tokens' copy, which has waited."""
    out, x_scales, w_scales, tokens = results
    full, free = ring[4], ring[5]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, V.tokens, ring[0].shape[2] // 4]
    )
    columns = _first_row(GROUP, 0, V) + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))
    lines = gl.arange(0, V.tokens, gl.SliceLayout(0, SUMS))
    total = gl.zeros([ROWS, V.tokens], gl.int32 if ring[0].dtype == gl.int8 else gl.float32, SUMS)
    up = total
    BY_CHANNEL: gl.constexpr = w_scales is not None and not V.blocked
    if BY_CHANNEL:
        by_output = gl.load(w_scales + columns, volatile=True)
        by_up = gl.load(w_scales + columns + (V.halves - 1) * V.outputs, volatile=True)
        mbarrier.wait(full.index(0), 0)
        by_token = gl.load(x_scales + lines, lines < tokens, 0.0, volatile=True)
    for step in range(_steps(V)[1]):
        at = step % V.stages
        mbarrier.wait(full.index(at), step // V.stages & 1)
        total = _add_step(total, at, ring, GROUP * V.halves, V)
        if V.halves == 2:
            up = _add_step(up, at, ring, GROUP * 2 + 1, V)
        mbarrier.arrive(free.index(at))
    result, ups = total.to(gl.float32), up.to(gl.float32)
    if BY_CHANNEL:
        result *= by_token[None, :] * by_output[:, None]
        ups *= by_token[None, :] * by_up[:, None]
    if V.halves == 2:
        result = gated(result, ups, V.activation)
    places = out + (lines * V.splits + gl.program_id(1)) * V.outputs
    gl.store(places[None, :] + columns[:, None], result, (lines < tokens)[None, :])


# out[t, s] = the part of x[t] @ w.T (gated or not) that falls in split s.
#
# A step takes BYTES of every row. Rows are whole steps, and ROWS divides the outputs.
# Grid: (cdiv(outputs, groups * ROWS), splits).
@gluon.jit(do_not_specialize=["tokens"])
def _stream(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    step_cycles: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    TILES: gl.constexpr = V.stages * V.groups * V.halves
    ring = (
        gl.allocate_shared_memory(x.dtype, [V.stages, V.tokens, x.block_shape[1]], x.layout),
        gl.allocate_shared_memory(gl.float32, [V.stages, V.tokens], FLAT),
        gl.allocate_shared_memory(w.dtype, [TILES, ROWS, w.block_shape[1]], w.layout),
        gl.allocate_shared_memory(gl.float32, [TILES, 1], FLAT),
        barriers(V.stages, 2 + V.blocked * 64),  # full: the copy engine twice, each copying thread
        barriers(V.stages, V.groups),  # free
    )
    results = (out, x_scales, w_scales, tokens)
    if V.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (results, ring, gl.constexpr(0), V)),
                (_copy_tokens, (x, x_scales, tokens, ring, V, OVERLAP)),
                (_copy_weights, (w, w_scales, step_cycles, ring, V)),
            ],
            [1, 1],
            [40, 40],
        )
    elif V.groups == 2:
        gl.warp_specialize(
            [
                (_multiply, (results, ring, gl.constexpr(0), V)),
                (_multiply, (results, ring, gl.constexpr(1), V)),
                (_copy_tokens, (x, x_scales, tokens, ring, V, OVERLAP)),
                (_copy_weights, (w, w_scales, step_cycles, ring, V)),
            ],
            [4, 1, 1],
            [V.registers, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (results, ring, gl.constexpr(0), V)),
                (_multiply, (results, ring, gl.constexpr(1), V)),
                (_multiply, (results, ring, gl.constexpr(2), V)),
                (_copy_tokens, (x, x_scales, tokens, ring, V, OVERLAP)),
                (_copy_weights, (w, w_scales, step_cycles, ring, V)),
            ],
            [4, 4, 1, 1],
            [V.registers, V.registers, 40, 40],
        )


def stream_matmul(x: Activations, weight: Matrix, stream: Stream, activation: str | None) -> Tensor:
    """[tokens, stream.splits, outputs], in float32 if split."""
    gpu, values, (groups, splits) = current_gpu(), x.operand(weight.encoding), stream
    (height, inputs), halves = weight.values.shape, 2 if activation else 1
    outputs, width = height // halves, STREAM_BYTES // values.itemsize
    tokens, depth = max(8, next_power_of_2(len(values))), inputs // width
    run = RUN if depth % RUN == 0 else 1
    share = cdiv(depth, splits * run) * run
    assert share * (splits - 1) < depth and (x.scales is None or x.scales.is_contiguous())
    stage_bytes = (groups * halves * STREAM_ROWS + tokens) * STREAM_BYTES + 4 * tokens + 64
    stages = min(MOST_STAGES, share, (gpu.shared_bytes - 1024) // stage_bytes) // run * run
    # No more than it needs, so that the small kernel before it fits on the same SMs.
    registers = min(152, 48 + (halves + 2) * max(16, tokens) // 2)
    grid = (cdiv(outputs, groups * STREAM_ROWS), splits)
    out = values.new_empty(
        len(values), splits, outputs, dtype=torch.float32 if splits > 1 else weight.dtype
    )
    launch(
        _stream,
        grid,
        *(describe(values, [tokens, width]), None if weight.scales is None else x.scales),
        *(describe(weight.values, [STREAM_ROWS, width]), weight.scales),
        *(out, len(values), weight.values.nbytes / share / gpu.bytes_a_cycle),
        _Variant(
            *(tokens, outputs, depth, share, splits, groups, halves, activation),
            *(weight.encoding == "fp8_group", stages, run, registers),
        ),
        num_warps=4,
        maxnreg=cdiv(groups * registers + 40, 8 * (groups + 1)) * 8,
    )
    return out
