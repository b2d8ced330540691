"""One pass over a row's logits, then one block of them for each of its likeliest tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, launch
from partita_kernels.logprobs import reference
from partita_kernels.logprobs.reference import Sampled
from partita_kernels.operands import cdiv, next_power_of_2
from partita_kernels.sampling.fused import BLOCK, INF, SPAN, load_kept, summarize_blocks

HEADER = tl.constexpr(reference.HEADER)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # ranks a token at -inf above no token


@triton.jit
def _source(
    raw: tl.tensor,
    adjusted: tl.tensor,
    cutoffs: tl.tensor,
    record: tl.tensor,
    vocabulary: tl.tensor,
) -> tl.tuple:
    """The logits that score this program's row, their cutoff, and one over their temperature."""
    index, processed = tl.program_id(0).to(tl.int64), tl.load(record + 2) != 0
    row = raw + index * vocabulary
    if processed:
        row = adjusted + index * vocabulary
    inv_temperature = 1.0 / tl.load(record + 3).to(tl.float32, bitcast=True)
    return row, tl.load(cutoffs + index, processed, -INF), inv_temperature


# Grid: (rows, cdiv(blocks, SPAN)). `maxima` and `sums` are [rows, blocks].
@triton.jit
def _summarize_scored(
    raw: tl.tensor,
    adjusted: tl.tensor,
    cutoffs: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    vocabulary: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    start = tl.load(starts + tl.program_id(0))
    if start > 0:
        row, cutoff, inv_temperature = _source(raw, adjusted, cutoffs, records + start, vocabulary)
        summarize_blocks(row, vocabulary, cutoff, inv_temperature, None, maxima, sums)


# As `reference.score`, from those summaries. Of equal logits, the lower id comes first.
# Grid: (rows,).
@triton.jit
def _score(
    raw: tl.tensor,
    adjusted: tl.tensor,
    cutoffs: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    sampled: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0)
    start = tl.load(starts + index)
    if start > 0:
        record, results = records + start, out + tl.load(places + index)
        row, cutoff, inv_temperature = _source(raw, adjusted, cutoffs, record, vocabulary)
        count, blocks = tl.cdiv(vocabulary, BLOCK), tl.arange(0, BLOCKS)
        block_maxima = tl.load(maxima + index * count + blocks, blocks < count, -INF)
        block_sums = tl.load(sums + index * count + blocks, blocks < count, 0.0)
        row_max = tl.max(block_maxima)
        log_sum = tl.log(tl.sum(block_sums * tl.exp((block_maxima - row_max) * inv_temperature)))

        own = load_kept(row, tl.maximum(tl.load(sampled + index), 0), vocabulary, cutoff)
        tl.store(results, tl.fma(own - row_max, inv_temperature, -log_sum))
        top, named = tl.load(record), tl.load(record + 1)
        for first in range(0, named, BLOCK):
            at = first + tl.arange(0, BLOCK)
            asked = load_kept(row, tl.load(record + HEADER + at, at < named, 0), vocabulary, cutoff)
            logprobs = tl.fma(asked - row_max, inv_temperature, -log_sum)
            tl.store(results + 1 + 2 * top + at, logprobs, at < named)

        # Each block's best among the tokens that come after the last one taken.
        heads = tl.where(blocks < count, tl.maximum(block_maxima, LOWEST), -INF)
        last = -1
        last_rank = INF
        for place in range(top):
            rank, block = tl.max(heads, axis=0, return_indices=True)
            tokens = block * BLOCK + tl.arange(0, BLOCK)
            ranks = tl.maximum(load_kept(row, tokens, vocabulary, cutoff), LOWEST)
            ranks = tl.where(tokens < vocabulary, ranks, -INF)
            fresh = (ranks == rank) & (tokens > tl.where(rank < last_rank, -1, last))
            last, last_rank = tl.min(tl.where(fresh, tokens, vocabulary - 1)), rank
            later = (ranks < rank) | ((ranks == rank) & (tokens > last))
            heads = tl.where(blocks == block, tl.max(tl.where(later, ranks, -INF)), heads)
            value = tl.where(rank > LOWEST, rank, -INF)
            tl.store(results + 1 + place, last.to(tl.float32))
            tl.store(results + 1 + top + place, tl.fma(value - row_max, inv_temperature, -log_sum))


def score(sampled: Sampled, records: Tensor, starts: Tensor, places: Tensor, out: Tensor) -> None:
    raw, adjusted, cutoffs, tokens = sampled
    assert raw.dtype == torch.float32 and raw.is_contiguous() and adjusted.is_contiguous()
    rows, vocabulary = raw.shape
    if cutoffs is None:  # one variant of the kernels gives a row the same bits in every batch
        cutoffs = raw.new_full((rows,), -torch.inf)
    blocks = cdiv(vocabulary, BLOCK.value)
    summaries = raw.new_empty(rows, blocks), raw.new_empty(rows, blocks)
    tensors = (raw, adjusted, cutoffs.contiguous(), records, starts, *summaries)
    launch(_summarize_scored, (rows, cdiv(blocks, SPAN.value)), *tensors, vocabulary)
    widest = next_power_of_2(blocks)
    launch(_score, (rows,), *tensors, tokens.contiguous(), places, out, vocabulary, widest)
