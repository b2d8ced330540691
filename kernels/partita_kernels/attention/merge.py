"""Merging partial attention results by their log-sum-exps."""

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.attention.flash import Results
from partita_kernels.attention.tiled import INF, store_heads
from partita_kernels.launch import (
    await_inputs,
    launch,
    padded_width,
    starts_next_early,
    warps_for,
    within,
)
from partita_kernels.operands import cdiv


@triton.jit
def _blend(
    sources: tl.tuple,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> tl.tuple:
    """The weighted mean of some heads' parts, and its log-sum-exp."""
    parts, part_lse, heads, begin, end = sources
    channels = tl.arange(0, BLOCK_DIM)
    total = tl.zeros((heads.shape[0], BLOCK_DIM), tl.float32)
    row_max, row_sum = tl.full(heads.shape, -INF, tl.float32), tl.zeros(heads.shape, tl.float32)
    for first in range(begin, end, BLOCK_PARTS):
        slots = first + tl.arange(0, BLOCK_PARTS)[None, :]
        inside = (heads < HEADS)[:, None] & (slots < end)
        lines = slots.to(tl.int64) * HEADS + heads[:, None]
        lse = tl.load(part_lse + lines, inside, -INF)
        held = inside[:, :, None] if DIM == BLOCK_DIM else inside[:, :, None] & (channels < DIM)
        values = tl.load(parts + lines[:, :, None] * DIM + channels, held, 0.0)
        new_max = tl.maximum(row_max, tl.max(lse, axis=1))
        base = tl.where(new_max > -INF, new_max, 0.0)
        weights, decay = tl.exp2(lse - base[:, None]), tl.exp2(row_max - base)
        total = total * decay[:, None] + tl.sum(values * weights[:, :, None], axis=1)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, axis=1)
    return total / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _blend_in_turn(
    sources: tl.tuple,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> tl.tuple:
    """`_blend` for several heads. Triton 3.8 would spread an axis of parts over the warps."""
    parts, part_lse, heads, begin, end = sources
    heads, channels = heads[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    total = tl.zeros((heads.shape[0], BLOCK_DIM), tl.float32)
    row_max, row_sum = tl.full(heads.shape, -INF, tl.float32), tl.zeros(heads.shape, tl.float32)
    for first in range(begin, end, BLOCK_PARTS):
        loaded, new_max = (), row_max  # type: tuple, tl.tensor
        for part in tl.static_range(BLOCK_PARTS):
            inside = (heads < HEADS) & (first + part < end)
            lines = (first + part) * HEADS + heads.to(tl.int64)
            lse = tl.load(part_lse + lines, inside, -INF)
            values = tl.load(parts + lines * DIM + channels, within(inside, channels, DIM), 0.0)
            loaded, new_max = loaded + ((lse, values),), tl.maximum(new_max, lse)  # noqa: RUF005
        base = tl.where(new_max > -INF, new_max, 0.0)
        decay = tl.exp2(row_max - base)
        total, row_max, row_sum = total * decay, new_max, row_sum * decay
        for part in tl.static_range(BLOCK_PARTS):
            weight = tl.exp2(loaded[part][0] - base)
            total, row_sum = total + loaded[part][1] * weight, row_sum + weight
    return total / row_sum, tl.sum(row_max + tl.log2(row_sum), 1)


# out[t] = the softmax-weighted mean of parts first_parts[t] to first_parts[t + 1].
#
#   parts [*, HEADS, DIM], part_lse [*, HEADS] (base 2); out, out_lse and scales are `Results`
#
# A token with no parts is left alone. Grid: (tokens, cdiv(HEADS, BLOCK_HEADS)).
@triton.jit
def _merge(
    parts: tl.tensor,
    part_lse: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    LONG_BLOCK_PARTS: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)  # from the host
    await_inputs(OVERLAP, EARLY)
    if begin == end:
        return
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    sources = (parts, part_lse, heads, begin, end)
    if BLOCK_HEADS > 1:
        mean, lse = _blend_in_turn(sources, HEADS, DIM, BLOCK_DIM, BLOCK_PARTS)
    elif LONG_BLOCK_PARTS > BLOCK_PARTS and end - begin > BLOCK_PARTS:  # a round waits for memory
        mean, lse = _blend(sources, HEADS, DIM, BLOCK_DIM, LONG_BLOCK_PARTS)
    else:
        mean, lse = _blend(sources, HEADS, DIM, BLOCK_DIM, BLOCK_PARTS)
    store_heads(mean, token * HEADS + heads, heads < HEADS, out, scales, DIM)
    if out_lse is not None:
        tl.store(out_lse + token * HEADS + heads, lse, heads < HEADS)


def merge(parts: Tensor, part_lse: Tensor, first_parts: Tensor, results: Results) -> None:
    tokens, (_, heads, head_dim) = len(first_parts) - 1, parts.shape
    dim = padded_width(head_dim)
    # A small batch is cut into many parts, and a large one into few.
    channels = 512 if tokens <= 64 else 1024
    block_heads, block_parts = (1, 16) if tokens <= 8 else (max(1, channels // dim), 4)
    grid = (tokens, cdiv(heads, block_heads))
    warps = warps_for(block_heads * block_parts * dim, per_thread=16 if 8 < tokens <= 64 else 32)
    long_parts = block_parts
    if tokens <= 8 and dim <= 128:  # a long context's parts then fit in registers all at once
        long_parts, warps = 128, 4
    sizes = (heads, head_dim, dim, block_heads, block_parts, long_parts, starts_next_early(tokens))
    launch(_merge, grid, parts, part_lse, first_parts, *results, *sizes, num_warps=warps)
