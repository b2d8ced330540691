"""Merging partial attention results by their log-sum-exps."""

import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import await_inputs, launch, warps_for

INF = tl.constexpr(float("inf"))


# out[t] = the softmax-weighted mean of parts first_parts[t] to first_parts[t + 1].
#
#   parts [*, HEADS, DIM], part_lse [*, HEADS] (base 2), out [T, HEADS, DIM], out_lse or None
#
# A token with no parts is left alone. Grid: (tokens, cdiv(HEADS, BLOCK_HEADS)).
@triton.jit
def _merge(
    parts: tl.tensor,
    part_lse: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)  # from the host
    await_inputs(OVERLAP, EARLY)
    if begin == end:
        return
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    channels = tl.arange(0, DIM)
    total = tl.zeros((BLOCK_HEADS, DIM), tl.float32)
    peak, mass = tl.full((BLOCK_HEADS,), -INF, tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    for first in range(begin, end, BLOCK_PARTS):
        slots = first + tl.arange(0, BLOCK_PARTS)[None, :]
        inside = (heads < HEADS)[:, None] & (slots < end)
        lines = slots.to(tl.int64) * HEADS + heads[:, None]
        lse = tl.load(part_lse + lines, inside, -INF)
        values = tl.load(parts + lines[:, :, None] * DIM + channels, inside[:, :, None], 0.0)
        new_peak = tl.maximum(peak, tl.max(lse, axis=1))
        base = tl.where(new_peak > -INF, new_peak, 0.0)
        weights, decay = tl.exp2(lse - base[:, None]), tl.exp2(peak - base)
        total = total * decay[:, None] + tl.sum(values * weights[:, :, None], axis=1)
        peak, mass = new_peak, mass * decay + tl.sum(weights, axis=1)
    targets = out + (token * HEADS + heads)[:, None] * DIM + channels[None, :]
    tl.store(targets, total / mass[:, None], (heads < HEADS)[:, None])
    if out_lse is not None:
        tl.store(out_lse + token * HEADS + heads, peak + tl.log2(mass), heads < HEADS)


def merge(
    parts: Tensor, part_lse: Tensor, first_parts: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    tokens, (_, heads, dim) = len(first_parts) - 1, parts.shape
    # A small batch is cut into many parts, and a large one into few.
    channels = 512 if tokens <= 64 else 1024
    block_heads, block_parts = (1, 16) if tokens <= 8 else (max(1, channels // dim), 4)
    grid = (tokens, triton.cdiv(heads, block_heads))
    warps = warps_for(block_heads * block_parts * dim, per_thread=16 if 8 < tokens <= 64 else 32)
    sizes = (heads, dim, block_heads, block_parts, tokens == 1)
    launch(_merge, grid, parts, part_lse, first_parts, out, lse, *sizes, num_warps=warps)
