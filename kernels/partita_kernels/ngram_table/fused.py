from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, launch, padded_width, warps_for
from partita_kernels.ngram_table import reference
from partita_kernels.ngram_table.reference import Hashes, History, Table
from partita_kernels.streams.low_rank import normed

LEAST_SCORE = tl.constexpr(reference.LEAST_SCORE)


@dataclass(frozen=True)
class _Table:
    order: int
    heads: int
    dim: int
    width: int  # `dim`, padded
    eos: int
    shard_rows: int
    first: int  # of a shard's rows, that this rank holds
    own: int


# As `reference.look_up`. FP8 values come as bytes, which GPUs before sm_89 can read too.
# Grid: (T, heads). `out` is [T, heads, dim], contiguous as the table is. Offsets are int64.
@triton.jit(do_not_specialize=["row_tokens"])
def _look_up_ngrams(
    tokens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_tokens: tl.tensor,
    N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    tokens += tl.load(rows + token).to(tl.int64) * row_tokens + position
    mixed, ended = tl.load(tokens).to(tl.int64) * tl.load(multipliers), position < 0
    for back in tl.static_range(1, N.order):
        earlier = tl.load(tokens - back, position >= back, N.eos)
        ended = ended | (earlier == N.eos)
        term = tl.where(ended, N.eos, earlier).to(tl.int64) * tl.load(multipliers + back)
        mixed = tl.where(head * (N.order - 1) >= (back - 1) * N.heads, mixed ^ term, mixed)
    size = tl.load(sizes + head)
    index = (mixed % size + size) % size + tl.load(offsets + head)  # Triton's % keeps the sign
    within = index % N.shard_rows - N.first
    held, line = (within >= 0) & (within < N.own), index // N.shard_rows * N.own + within
    channels = tl.arange(0, N.width)
    found = tl.load(values + line * N.dim + channels, held & (channels < N.dim), 0)
    if scales is not None:  # in float16's bits, the same number is 256 times smaller
        bits = (found.to(tl.int32) & 0x7F) << 7 | (found.to(tl.int32) & 0x80) << 8
        found = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        found *= tl.load(scales + line, held, 0.0)
    tl.store(out + (token * N.heads + head) * N.dim + channels, found, channels < N.dim)


# As `reference.gate`. All are contiguous. Grid: (T, n).
@triton.jit
def _gate_ngrams(
    streams: tl.tensor,
    projected: tl.tensor,
    stream_norm: tl.tensor,
    key_norm: tl.tensor,
    result_norm: tl.tensor,
    gated: tl.tensor,
    gated_normed: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, count, columns = tl.program_id(0).to(tl.int64), tl.num_programs(1), tl.arange(0, WIDTH)
    own, inside = tl.program_id(1) * HIDDEN + columns, columns < HIDDEN
    places = token * count * HIDDEN + own
    projected += token * (count + 1) * HIDDEN
    query = normed(tl.load(streams + places, inside, 0.0), stream_norm + own, eps, HIDDEN)
    key = normed(tl.load(projected + own, inside, 0.0), key_norm + own, eps, HIDDEN)
    score = tl.sum(query * key) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), LEAST_SCORE))
    value = tl.load(projected + count * HIDDEN + columns, inside, 0.0).to(tl.float32)
    value *= tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    tl.store(gated + places, value, inside)
    tl.store(gated_normed + places, normed(value, result_norm + own, eps, HIDDEN), inside)


def look_up(
    history: History, hashes: Hashes, table: Table, *, eos: int, dtype: torch.dtype
) -> Tensor:
    assert table.values.is_contiguous() and history.tokens.stride(1) == 1
    tokens, heads, dim = len(history.rows), len(hashes.sizes), table.values.shape[1]
    variant = _Table(
        order=len(hashes.multipliers),
        heads=heads,
        dim=dim,
        width=padded_width(dim),
        eos=eos,
        shard_rows=table.shard_rows,
        first=table.own.start,
        own=len(table.own),
    )
    values = table.values if table.scales is None else table.values.view(torch.uint8)
    out = values.new_empty((tokens, heads * dim), dtype=dtype)
    arguments = (*history, *hashes, values, table.scales, out, history.tokens.stride(0), variant)
    launch(_look_up_ngrams, (tokens, heads), *arguments, num_warps=1)
    return out


def gate(
    streams: Tensor, projected: Tensor, norms: tuple[Tensor, ...], eps: float
) -> tuple[Tensor, Tensor]:
    assert streams.is_contiguous() and projected.is_contiguous()
    (tokens, count, hidden), width = streams.shape, padded_width(streams.shape[2])
    results = streams.new_empty(tokens, count * hidden), streams.new_empty(tokens, count * hidden)
    arguments = (streams, projected, *norms, *results, float(eps), hidden, width)
    launch(_gate_ngrams, (tokens, count), *arguments, num_warps=warps_for(width))
    return results
