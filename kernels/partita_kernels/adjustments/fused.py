"""These kernels touch only the logits that change, so their cost follows a row's length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.adjustments import reference
from partita_kernels.adjustments.reference import History
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import cdiv

HEADER, ANY_TOKEN = tl.constexpr(reference.HEADER), tl.constexpr(reference.ANY_TOKEN)
INF, LARGEST = tl.constexpr(float("inf")), tl.constexpr(torch.finfo(torch.float32).max)
CHUNK, RUNS = tl.constexpr(2048), tl.constexpr(256)  # tokens, and banned runs, at once
MASK_WORDS = tl.constexpr(128)


@triton.jit
def _load_tokens(tokens: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A chunk, with -1 from `end` on."""
    places = first + tl.arange(0, CHUNK)
    return tl.load(tokens + places, places < end, -1)


@triton.jit
def _penalize(
    row: tl.tensor,
    counts: tl.tensor,
    known: tl.tensor,
    prompt: tl.tensor,
    length: tl.tensor,
    record: tl.tensor,
) -> None:
    """A token's entry in `counts` becomes 1 plus its uses in the reply. Of the threads that hold
    that token, the one which takes the entry away then changes its logit."""
    repetition = tl.load(record).to(tl.float32, bitcast=True)
    presence = tl.load(record + 1).to(tl.float32, bitcast=True)
    frequency = tl.load(record + 2).to(tl.float32, bitcast=True)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        begin = tl.where(repetition != 1, 0, prompt)
        for first in range(begin, length, CHUNK):
            tokens = _load_tokens(known, first, length)
            tl.store(counts + tokens, 1, tokens >= 0)
        tl.debug_barrier()
        for first in range(prompt, length, CHUNK):
            tokens = _load_tokens(known, first, length)
            tl.atomic_add(counts + tokens, 1, tokens >= 0, sem="relaxed")
        tl.debug_barrier()
        for first in range(begin, length, CHUNK):
            tokens = _load_tokens(known, first, length)
            uses = tl.atomic_xchg(counts + tokens, 0, tokens >= 0, sem="relaxed") - 1
            taken = (tokens >= 0) & (uses >= 0)
            values = tl.load(row + tokens, taken, 0.0)
            values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
            values = tl.where(values > LARGEST, LARGEST, values)  # a NaN stays
            values = tl.where(values < -LARGEST, -LARGEST, values)
            values -= tl.fma(uses.to(tl.float32), frequency, 0.0)  # rounded before the difference
            tl.store(row + tokens, values - tl.where(uses > 0, presence, 0.0), taken)
        tl.debug_barrier()


# As `reference.adjust`. Grid: (rows,). `counts` is int32 [rows, vocabulary], and may hold anything.
@triton.jit(do_not_specialize=["row_tokens"])
def _adjust(
    logits: tl.tensor,
    counts: tl.tensor,
    history: tl.tensor,
    ends: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    row_tokens: tl.tensor,
    vocabulary: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + index)
    if start > 0:
        row, record, end = logits + index * vocabulary, records + start, tl.load(ends + index)
        length = (end % row_tokens).to(tl.int32)
        known, prompt, min_tokens = history + end - length, tl.load(record + 3), tl.load(record + 4)
        biases, stops = tl.load(record + 5), tl.load(record + 6)
        runs, width = tl.load(record + 7), tl.load(record + 8)
        _penalize(row, counts + index * vocabulary, known, prompt, length, record)

        biased = record + HEADER
        for first in range(0, biases, CHUNK):
            tokens = _load_tokens(biased, first, biases)
            bias = _load_tokens(biased + biases, first, biases).to(tl.float32, bitcast=True)
            tl.store(row + tokens, tl.load(row + tokens, tokens >= 0, 0.0) + bias, tokens >= 0)
        tl.debug_barrier()

        stop_tokens = biased + 2 * biases
        for first in range(0, tl.where(length - prompt < min_tokens, stops, 0), CHUNK):
            tokens = _load_tokens(stop_tokens, first, stops)
            tl.store(row + tokens, -INF, tokens >= 0)
        for first in range(0, runs, RUNS):
            numbers = first + tl.arange(0, RUNS)
            run, begun = stop_tokens + stops + numbers * width, numbers < runs
            for at in range(width - 1):
                position = length - (width - 1) + at
                written = tl.load(known + position, position >= prompt, ANY_TOKEN)
                head = tl.load(run + at, numbers < runs, ANY_TOKEN)
                begun &= (head == written) | (head == ANY_TOKEN)
            tl.store(row + tl.load(run + width - 1, begun, 0), -INF, begun)


# As `reference.mask`; it reads no logit. Grid: (rows, cdiv(vocabulary, 32 * MASK_WORDS)).
@triton.jit
def _mask(
    logits: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    vocabulary: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + index)
    if start > 0:
        places = tl.program_id(1) * MASK_WORDS + tl.arange(0, MASK_WORDS)[:, None]
        words = tl.load(records + start + places, places * 32 < vocabulary, 0)
        bits = tl.arange(0, 32)
        tokens = places * 32 + bits[None, :]
        ruled_out = ((words >> bits[None, :] & 1) == 0) & (tokens < vocabulary)
        tl.store(logits + index * vocabulary + tokens, -INF, ruled_out)


def adjust(logits: Tensor, history: History, records: Tensor, starts: Tensor) -> Tensor:
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    counts = torch.empty_like(logits, dtype=torch.int32)
    tensors = (logits, counts, history.tokens, history.ends, records, starts)
    launch(_adjust, (len(logits),), *tensors, history.row_tokens, logits.shape[1], num_warps=8)
    return logits


def mask(logits: Tensor, records: Tensor, starts: Tensor) -> Tensor:
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    rows, vocabulary = logits.shape
    grid = (rows, cdiv(vocabulary, 32 * MASK_WORDS.value))
    launch(_mask, grid, logits, records, starts, vocabulary)
    return logits
