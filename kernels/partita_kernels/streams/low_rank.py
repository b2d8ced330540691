"""The kernels around the two GEMMs that give Qwen a gate for each channel of each stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, launch, padded_width, warps_for
from partita_kernels.operands import cdiv

COLUMNS = 1024  # in a program of `_mix_streams`


@triton.jit
def normed(x: tl.tensor, weights: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """One stream in float32, as `reference.norm_streams` has it. Its padding must be zero."""
    wide = x.to(tl.float32)
    gains = 1 + tl.load(weights, tl.arange(0, x.shape[0]) < HIDDEN, 0.0).to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * gains


# Grid: (T, n). All are contiguous.
@triton.jit
def _norm_streams(
    streams: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    columns = tl.arange(0, WIDTH)
    own, inside = tl.program_id(1) * HIDDEN + columns, columns < HIDDEN
    places = tl.program_id(0).to(tl.int64) * tl.num_programs(1) * HIDDEN + own
    x = tl.load(streams + places, inside, 0.0)
    tl.store(out + places, normed(x, weight + own, eps, HIDDEN), inside)


# As `reference.activate`. `gates` may be None. Grid: (T,). All are contiguous.
@triton.jit(do_not_specialize=["parts"])
def _activate_low_rank(
    partials: tl.tensor,
    low_rank: tl.tensor,
    gates: tl.tensor,
    parts: tl.tensor,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    logits = tl.zeros((WIDTH,), tl.float32)
    for part in range(parts):
        own = partials + (token * parts + part) * OUTPUTS
        logits += tl.load(own + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    logits /= COUNT
    squashed = tl.sigmoid(logits)
    tl.store(low_rank + token * RANK + columns, logits * squashed, columns < RANK)
    if gates is not None:
        is_gate = (columns >= RANK) & (columns < OUTPUTS)
        tl.store(gates + token * COUNT + (columns - RANK), 2 * squashed, is_gate)


# As `reference.mix`. Grid: (T, cdiv(HIDDEN, C)). All are contiguous.
@triton.jit
def _mix_streams(
    streams: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    COUNT: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * C + tl.arange(0, C)
    inside, total = columns < HIDDEN, tl.zeros((C,), tl.float32)
    for stream in tl.static_range(COUNT):
        places = (token * COUNT + stream) * HIDDEN + columns
        gains = tl.sigmoid(tl.load(logits + places, inside, 0.0).to(tl.float32))
        total += gains * tl.load(streams + places, inside, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total / COUNT, inside)


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert streams.is_contiguous()
    (tokens, count, hidden), width = streams.shape, padded_width(streams.shape[2])
    out = streams.new_empty(tokens, count * hidden)
    arguments = (streams, weight, out, float(eps), hidden, width)
    launch(_norm_streams, (tokens, count), *arguments, num_warps=warps_for(width))
    return out


def activate(partials: Tensor, streams: Tensor, rank: int) -> tuple[Tensor, ...]:
    assert partials.is_contiguous()
    (tokens, parts, outputs), count = partials.shape, streams.shape[1]
    low_rank = streams.new_empty(tokens, rank)
    gates = partials.new_empty((tokens, 1, count), dtype=torch.float32) if outputs > rank else None
    sizes = (parts, rank, outputs, padded_width(outputs), count)
    launch(_activate_low_rank, (tokens,), partials, low_rank, gates, *sizes)
    return (low_rank,) if gates is None else (low_rank, gates)


def mix(streams: Tensor, logits: Tensor) -> Tensor:
    assert streams.is_contiguous() and logits.is_contiguous()
    tokens, count, hidden = streams.shape
    out, columns = streams.new_empty(tokens, hidden), min(COLUMNS, padded_width(hidden))
    grid = (tokens, cdiv(hidden, columns))
    launch(_mix_streams, grid, streams, logits, out, hidden, count, columns)
    return out
