import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import cdiv, next_power_of_2
from partita_kernels.sampling import reference
from partita_kernels.sampling.interface import SamplerBackend
from partita_kernels.sampling.reference import Draws

BLOCK = tl.constexpr(reference.BLOCK)
FAILED = tl.constexpr(reference.FAILED)
BLOCK_LEVEL = tl.constexpr(reference.BLOCK_LEVEL)
TOKEN_LEVEL = tl.constexpr(reference.TOKEN_LEVEL)
INF = tl.constexpr(float("inf"))
SPAN = tl.constexpr(4)  # blocks that one program summarises
CHUNK = tl.constexpr(8192)  # logits that a cutoff search reads at once
CANDIDATES = tl.constexpr(2048)  # what a search narrows a row to, before it goes on in registers


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * 0x21F0AAAD
    word = (word ^ word >> 15) * 0x735A2D97
    return word ^ word >> 15


@triton.jit
def _gumbel(counters: tl.tensor, LEVEL: tl.constexpr, indices: tl.tensor) -> tl.tensor:
    low, high = tl.load(counters).to(tl.uint32), tl.load(counters + 1).to(tl.uint32)
    position = tl.load(counters + 2).to(tl.uint32)
    first = _mix(_mix(low) + position)
    second = _mix(_mix(high ^ _mix(position)) + LEVEL)
    bits = _mix(_mix(first ^ _mix(indices.to(tl.uint32) + 1)) + second)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def load_kept(
    row: tl.tensor, tokens: tl.tensor, vocabulary: tl.tensor, cutoff: tl.tensor
) -> tl.tensor:
    """Logits with those under the cutoff at -inf, and NaN at +inf, where a maximum finds it."""
    values = tl.load(row + tokens, tokens < vocabulary, -INF)
    return tl.where(values < cutoff, -INF, tl.where(values == values, values, INF))


@triton.jit
def summarize_blocks(
    row: tl.tensor,
    vocabulary: tl.tensor,
    cutoff: tl.tensor,
    inv_temperature: tl.tensor,
    bounds: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
) -> None:
    """Each block's largest kept logit, and its sum of exp((logit - largest) / temperature).

    Grid: (rows, cdiv(blocks, SPAN)). The last three are [rows, blocks]. A block is not read if
    `bounds` is given, and shows that all of it is below the cutoff.
    """
    count, blocks = tl.cdiv(vocabulary, BLOCK), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places = tl.program_id(0).to(tl.int64) * count + blocks
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    if bounds is None:
        values = load_kept(row, tokens, vocabulary, cutoff)
    else:
        skipped = tl.load(bounds + places, blocks < count, -INF) < cutoff
        values = load_kept(row, tokens, tl.where(skipped, 0, vocabulary)[:, None], cutoff)
    row_max = tl.max(values, axis=1)
    row_sum = tl.sum(tl.exp((values - row_max[:, None]) * inv_temperature), axis=1)
    tl.store(maxima + places, row_max, blocks < count)
    tl.store(sums + places, tl.where(row_max > -INF, row_sum, 0.0), blocks < count)


@triton.jit
def _summarize(
    logits: tl.tensor,
    settings: tl.tensor,
    cutoffs: tl.tensor,
    bounds: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    cutoff = -INF if cutoffs is None else tl.load(cutoffs + row)
    inv_temperature = 1.0 / tl.load(settings + row * 4)
    summarize_blocks(
        logits + row * stride, vocabulary, cutoff, inv_temperature, bounds, maxima, sums
    )


# Draw a block from the summaries, then a token from that block. Grid: (rows,).
@triton.jit
def _draw(
    logits: tl.tensor,
    settings: tl.tensor,
    counters: tl.tensor,
    cutoffs: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(settings + row * 4)
    count, blocks = tl.cdiv(vocabulary, BLOCK), tl.arange(0, BLOCKS)
    merits = tl.load(maxima + row * count + blocks, blocks < count, -INF)
    row_sum = tl.load(sums + row * count + blocks, blocks < count, 0.0)
    row_max = tl.max(merits)
    if temperature > 0:
        noise = _gumbel(counters + row * 3, BLOCK_LEVEL, blocks)
        merits = (merits - row_max) / temperature + tl.log(row_sum) + noise
    first = tl.argmax(merits, axis=0) * BLOCK
    cutoff = -INF if cutoffs is None else tl.load(cutoffs + row)
    values = load_kept(logits + row * stride, first + tl.arange(0, BLOCK), vocabulary, cutoff)
    if temperature > 0:
        token_noise = _gumbel(counters + row * 3, TOKEN_LEVEL, tl.arange(0, BLOCK))
        values = (values - row_max) / temperature + token_noise
    tl.store(out + row, tl.where(tl.abs(row_max) < INF, first + tl.argmax(values, axis=0), FAILED))


@triton.jit
def _weights(values: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """Each token's odds. An inverse temperature of 0 gives 1 for each, so their sum is a count."""
    return tl.where(values > -INF, tl.exp((values - row_max) * inv_temperature), 0.0)


@triton.jit
def _weigh(
    row: tl.tensor,
    vocabulary: tl.tensor,
    pivot: tl.tensor,
    row_max: tl.tensor,
    inv_temperature: tl.tensor,
) -> tl.tuple:
    """The count and the weight of the logits at or above `pivot`, and the least of them."""
    counts, weights = tl.zeros((CHUNK,), tl.int32), tl.zeros((CHUNK,), tl.float32)
    least = tl.full((CHUNK,), INF, tl.float32)
    for first in tl.range(0, vocabulary, CHUNK, num_stages=3):
        values = load_kept(row, first + tl.arange(0, CHUNK), vocabulary, pivot)
        counts += (values > -INF).to(tl.int32)
        weights += _weights(values, row_max, inv_temperature)
        least = tl.minimum(least, tl.where(values > -INF, values, INF))
    return tl.sum(counts), tl.sum(weights), tl.min(least)


@triton.jit
def _search(
    row: tl.tensor,
    vocabulary: tl.tensor,
    scratch: tl.tensor,
    low: tl.tensor,
    count: tl.tensor,
    row_max: tl.tensor,
    inv_temperature: tl.tensor,
    target: tl.tensor,
) -> tl.tensor:
    """The largest logit at or above which the weight reaches `target`, or `low` if none does.

    `count` logits lie at or above `low`. The answer stays in [low, high) while that is halved.
    """
    high, count_above, weight_above = INF, 0, 0.0
    pivot = tl.maximum(0.5 * (low + row_max), row_max - 8.0)
    while (count - count_above > CANDIDATES) & (low < pivot) & (pivot < high):
        found, weight, least = _weigh(row, vocabulary, pivot, row_max, inv_temperature)
        if weight >= target:
            low, count = least, found
        else:
            high, count_above, weight_above = pivot, found, weight
        pivot = tl.maximum(
            0.5 * (low + tl.minimum(high, row_max)), high - 2 * (row_max - high) - 8.0
        )
        pivot = tl.where(high == INF, tl.maximum(0.5 * (low + row_max), row_max - 8.0), pivot)
    if count - count_above <= CANDIDATES:
        taken = 0
        for first in range(0, vocabulary, CHUNK):
            values = load_kept(row, first + tl.arange(0, CHUNK), vocabulary, low)
            inside = ((values > -INF) & (values < high)).to(tl.int32)
            tl.store(scratch + taken + tl.cumsum(inside, 0) - 1, values, inside > 0)
            taken += tl.sum(inside)
        tl.debug_barrier()
        places = tl.arange(0, CANDIDATES)
        candidates = tl.load(scratch + places, places < taken, -INF)
        tl.debug_barrier()
        weights = _weights(candidates, row_max, inv_temperature)
        top = tl.max(candidates)
        while low < top:  # both ends are candidates, and each round drops at least one
            middle = 0.5 * (low + top)
            above = tl.where(middle > low, candidates >= middle, candidates > low)
            if weight_above + tl.sum(tl.where(above, weights, 0.0)) >= target:
                low = tl.min(tl.where(above, candidates, INF))
            else:
                top = tl.max(tl.where(above, -INF, candidates))
    return low


@triton.jit
def _shortlist(
    row: tl.tensor, vocabulary: tl.tensor, block_maxima: tl.tensor, floor: tl.tensor, out: tl.tensor
) -> tl.tensor:
    """Copy up to CHUNK logits at or above `floor`, reading only their blocks. Counts them all."""
    wanted = block_maxima >= floor
    numbers, taken = tl.cumsum(wanted.to(tl.int32), 0), 0
    for number in range(tl.max(numbers)):
        first = tl.sum((numbers <= number).to(tl.int32)) * BLOCK
        values = load_kept(row, first + tl.arange(0, BLOCK), vocabulary, floor)
        places = taken + tl.cumsum((values > -INF).to(tl.int32), 0)
        tl.store(out + places - 1, values, (values > -INF) & (places <= CHUNK))
        taken = tl.max(places)
    tl.debug_barrier()
    return taken


# Each row's cutoff, as `reference.find_cutoffs` defines it, without a sort. Grid: (rows,).
@triton.jit
def _find_cutoffs(
    logits: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    scratch: tl.tensor,
    cutoffs: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    row, settings = logits + index * stride, settings + index * 4
    scratch += index * (CANDIDATES + CHUNK)
    temperature, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    count, blocks = tl.cdiv(vocabulary, BLOCK), tl.arange(0, BLOCKS)
    block_maxima = tl.load(maxima + index * count + blocks, blocks < count, -INF)
    row_max = tl.max(block_maxima)
    cutoff = -INF
    if (temperature > 0) & (tl.abs(row_max) < INF):
        if top_k > 0:
            # At least k logits reach the k-th best of the blocks' maxima, and seldom many more.
            reached = tl.sum((block_maxima[None, :] >= block_maxima[:, None]).to(tl.int32), axis=1)
            floor = tl.max(tl.where(reached >= top_k, block_maxima, -INF))
            if floor > -INF:
                taken = _shortlist(row, vocabulary, block_maxima, floor, scratch + CANDIDATES)
                if taken <= CHUNK:
                    row, vocabulary = scratch + CANDIDATES, taken
            found, _, least = _weigh(row, vocabulary, floor, row_max, 0.0)
            cutoff = _search(row, vocabulary, scratch, least, found, row_max, 0.0, top_k)
        if top_p < 1:
            inv_temperature = 1.0 / temperature
            found, total, least = _weigh(row, vocabulary, cutoff, row_max, inv_temperature)
            target = tl.maximum(top_p * total, 1e-30)
            cutoff = _search(
                row, vocabulary, scratch, least, found, row_max, inv_temperature, target
            )
        cutoff = tl.maximum(cutoff, row_max + temperature * tl.log(min_p))
    tl.store(cutoffs + index, cutoff)


def _summaries(
    logits: Tensor, draws: Draws, cutoffs: Tensor | None = None, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    assert logits.dtype == torch.float32 and logits.stride(1) == 1
    assert draws.settings.is_contiguous() and draws.counters.is_contiguous()
    rows, vocabulary = logits.shape
    blocks = cdiv(vocabulary, reference.BLOCK)
    maxima, sums = logits.new_empty(rows, blocks), logits.new_empty(rows, blocks)
    tensors = (logits, draws.settings, cutoffs, bounds, maxima, sums)
    grid = (rows, cdiv(blocks, SPAN.value))
    launch(_summarize, grid, *tensors, logits.stride(0), vocabulary)
    return maxima, sums


def find_cutoffs(logits: Tensor, draws: Draws, *, block_maxima: Tensor | None = None) -> Tensor:
    rows, vocabulary = logits.shape
    maxima = _summaries(logits, draws)[0] if block_maxima is None else block_maxima
    scratch, cutoffs = logits.new_empty(rows, (CANDIDATES + CHUNK).value), logits.new_empty(rows)
    tensors = (logits, draws.settings, maxima, scratch, cutoffs)
    blocks = next_power_of_2(maxima.shape[1])
    launch(_find_cutoffs, (rows,), *tensors, logits.stride(0), vocabulary, blocks, num_warps=16)
    return cutoffs


def draw(
    logits: Tensor, draws: Draws, cutoffs: Tensor | None, *, block_maxima: Tensor | None = None
) -> Tensor:
    rows, vocabulary = logits.shape
    maxima, sums = _summaries(logits, draws, cutoffs, block_maxima)
    out, blocks = logits.new_empty(rows, dtype=torch.int32), next_power_of_2(maxima.shape[1])
    tensors = (logits, *draws, cutoffs, maxima, sums, out)
    launch(_draw, (rows,), *tensors, logits.stride(0), vocabulary, blocks, num_warps=8)
    return out


class Backend(SamplerBackend):
    find_cutoffs, draw = staticmethod(find_cutoffs), staticmethod(draw)

    def filter_and_draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """After one pass over the logits, both read only the blocks that hold a kept token."""
        maxima, _ = _summaries(logits, draws)
        cutoffs = self.find_cutoffs(logits, draws, block_maxima=maxima)
        return self.draw(logits, draws, cutoffs, block_maxima=maxima), cutoffs
