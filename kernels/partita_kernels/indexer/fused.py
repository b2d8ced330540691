"""A token's scores are never all held: a program scores a round of keys, and keeps the best.

So the workspace and the grids depend on the step's size alone, and not on any context.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.gpu import current_gpu
from partita_kernels.indexer.reference import Lookup
from partita_kernels.indexer.top_k import keep_best, ranks_of
from partita_kernels.launch import await_inputs, few_rows, launch, padded_width, within
from partita_kernels.operands import cdiv, next_power_of_2
from partita_kernels.rope.fused import load_rotated, partner_channels, rope_factors, store_cached

# The layer's spec repeats these four, to count the workspace.
PROGRAMS = 256
ROOM = 8  # a program holds so many times top_k scores
SPLIT_TOKENS = 128  # so many leading tokens of a step, which are its decodes, are split
SPLITS = 16  # the most programs that such a token takes


@dataclass(frozen=True)
class _Head:
    dim: int
    width: int  # `dim`, padded
    pairs: int
    interleaved: bool


@dataclass(frozen=True)
class _Search(_Head):
    heads: int
    head_block: int  # `heads`, padded
    page: int
    top_k: int
    keys: int  # scored at once
    round_keys: int  # scored between two selections; a multiple of `keys`
    least_span: int  # of a split; a multiple of `keys`
    splits: int
    block: int  # list entries at once
    held: int  # list entries in registers


# Grid: (T,). `keys` is [T, dim] and `cache` [slots, dim], both contiguous.
@triton.jit
def _store_index_keys(
    keys: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, H.width)[None, :]
    inside, partners = channels < H.dim, partner_channels(channels, H)
    paired = inside & (partners < H.dim)
    own = tl.load(keys + token * H.dim + channels, inside, 0.0).to(tl.float32)
    other = tl.load(keys + token * H.dim + partners, paired, 0.0).to(tl.float32)
    mean = tl.sum(own) / H.dim
    own = tl.where(inside, own - mean, 0.0)
    inverse = tl.rsqrt(tl.sum(own * own) / H.dim + eps)
    own *= inverse * tl.load(gain + channels, inside, 0.0)
    own += tl.load(bias + channels, inside, 0.0)
    other = (other - mean) * inverse * tl.load(gain + partners, paired, 0.0)
    other += tl.load(bias + partners, paired, 0.0)
    cos, sin = rope_factors(angles + token * 2 * H.pairs, H)
    store_cached(cache + tl.load(slots + token) * H.dim + channels, own * cos + other * sin, inside)


@triton.jit
def _shortlists_of(
    token: tl.tensor, length: tl.tensor, split_tokens: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Where a token's shortlists begin, the keys that each covers, and how many it keeps."""
    share = tl.maximum(tl.cdiv(length, S.splits * S.keys) * S.keys, S.least_span)
    first = token + tl.minimum(token, split_tokens) * (S.splits - 1)
    span = tl.where(token < split_tokens, share, length)
    return first.to(tl.int64) * S.top_k, span, tl.minimum(span, S.top_k)


@triton.jit
def _score(
    asking: tl.tuple,
    cached: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    ranks: tl.tensor,
    ids: tl.tensor,
    S: tl.constexpr,
) -> None:
    """List the ranks and positions of the keys from `begin` to `end`."""
    query, weight = asking
    cache, pages = cached
    lanes, channels = tl.arange(0, S.keys), tl.arange(0, S.width)[None, :]
    for start in range(begin, end, S.keys):
        places = start + lanes
        live = places < end
        lines = tl.load(pages + places // S.page, live, 0).to(tl.int64) * S.page + places % S.page
        held = within(live[:, None], channels, S.dim)
        keys = tl.load(cache + lines[:, None] * S.dim + channels, held, 0.0)
        by_head = tl.dot(keys.to(query.dtype), query.T, input_precision="ieee")
        scores = tl.sum(tl.maximum(by_head, 0.0) * weight[None, :], 1)
        tl.store(ranks + (places - begin), ranks_of(scores), live)
        tl.store(ids + (places - begin), places, live)


# For each token with more than top_k keys, and each split of them: the best top_k, in order.
#
#   queries  [T, heads, dim], weights [T, partials, heads]  contiguous
#   scratch  [programs, 2, top_k + round_keys]              ranks, and positions
#   listed_ranks, listed_ids  [shortlists, top_k]           a token's are adjacent, with no gaps
#
# Grid: (programs,), each of which loops over shortlists and reads only its own scratch.
@triton.jit(do_not_specialize=["row_pages", "partials", "split_tokens", "shortlists"])
def _shortlist(
    queries: tl.tensor,
    weights: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    scratch: tl.tensor,
    listed_ranks: tl.tensor,
    listed_ids: tl.tensor,
    row_pages: tl.tensor,
    partials: tl.tensor,
    split_tokens: tl.tensor,
    shortlists: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    ranks = scratch + tl.program_id(0) * 2 * (S.top_k + S.round_keys)
    ids, lanes = ranks + S.top_k + S.round_keys, tl.arange(0, S.block)
    for work in tl.range(tl.program_id(0), shortlists, tl.num_programs(0), disable_licm=True):
        # Split by split, so that short contexts, which use only their first, spread evenly.
        is_split = work < split_tokens * S.splits
        token = tl.where(is_split, work % split_tokens, work - split_tokens * (S.splits - 1))
        split, length = tl.where(is_split, work // split_tokens, 0), tl.load(positions + token) + 1
        first, span, size = _shortlists_of(token, length, split_tokens, S)
        begin, end = split * span, tl.minimum((split + 1) * span, length)
        if (length > S.top_k) & (begin < end):
            own, heads = token.to(tl.int64), tl.arange(0, S.head_block)
            source = queries + (own * S.heads + heads[:, None]) * S.dim
            query = load_rotated(source, heads[:, None] < S.heads, angles + own * 2 * S.pairs, S)
            weight = tl.zeros((S.head_block,), tl.float32)
            for part in range(partials):
                at = (own * partials + part) * S.heads + heads
                weight += tl.load(weights + at, heads < S.heads, 0.0)
            asking = query.to(queries.dtype.element_ty), weight
            cached = cache, page_table + tl.load(rows + token).to(tl.int64) * row_pages
            best_ranks = listed_ranks + (first + split * size)
            best_ids = listed_ids + (first + split * size)
            for start in range(begin, end, S.round_keys):
                held = tl.where(start > begin, S.top_k, 0)  # the best so far compete again
                for entry in range(0, held, S.block):
                    places = entry + lanes
                    kept = places < held
                    tl.store(ranks + places, tl.load(best_ranks + places, kept), kept)
                    tl.store(ids + places, tl.load(best_ids + places, kept), kept)
                stop = tl.minimum(start + S.round_keys, end)
                drops = end - begin > S.top_k  # otherwise the scores are the shortlist
                scored = tl.where(drops, ranks, best_ranks), tl.where(drops, ids, best_ids)
                _score(asking, cached, start, stop, scored[0] + held, scored[1] + held, S)
                if drops:
                    tl.debug_barrier()
                    count = held + stop - start
                    keep_best(
                        ranks, ids, count, best_ranks, best_ids, None, S.top_k, S.block, S.held
                    )
                    tl.debug_barrier()


# chosen[t] = the best top_k of the token's shortlists, or all of its positions.
# Grid: (T, 1), or (T, HELD / SHARE), where each program finds the threshold and copies its share.
@triton.jit(do_not_specialize=["split_tokens"])
def _merge_shortlists(
    positions: tl.tensor,
    listed_ranks: tl.tensor,
    listed_ids: tl.tensor,
    chosen: tl.tensor,
    split_tokens: tl.tensor,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
    SHARE: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    length = tl.load(positions + token) + 1
    chosen += token.to(tl.int64) * S.top_k
    if length > S.top_k:
        first, span, size = _shortlists_of(token, length, split_tokens, S)
        count = length // span * size + tl.minimum(length % span, S.top_k)
        ranks, ids = listed_ranks + first, listed_ids + first
        if SHARE == 0:
            keep_best(ranks, ids, count, None, chosen, None, S.top_k, BLOCK, HELD)
        elif tl.program_id(1) * SHARE < count:
            share = tl.program_id(1) * SHARE, (tl.program_id(1) + 1) * SHARE
            if count <= HELD // 2:  # the search for the threshold compares all that is held
                keep_best(ranks, ids, count, None, chosen, share, S.top_k, BLOCK, HELD // 2)
            else:
                keep_best(ranks, ids, count, None, chosen, share, S.top_k, BLOCK, HELD)
    elif tl.program_id(1) == 0:
        for entry in range(0, S.top_k, BLOCK):
            places = entry + tl.arange(0, BLOCK)
            tl.store(chosen + places, tl.minimum(places, length - 1), places < S.top_k)


# Grid: (T, cdiv(TOP_K, BLOCK)). `chosen` and `slots` are [T, TOP_K], contiguous.
@triton.jit(do_not_specialize=["row_pages"])
def _chosen_slots(
    chosen: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    row_pages: tl.tensor,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    entries = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = tl.load(chosen + token * TOP_K + entries, entries < TOP_K, 0)
    pages = tl.load(page_table + tl.load(rows + token).to(tl.int64) * row_pages + places // PAGE)
    tl.store(slots + token * TOP_K + entries, pages * PAGE + places % PAGE, entries < TOP_K)


def norm_rope_and_store(
    keys: Tensor,
    angles: Tensor,
    slots: Tensor,
    cache: Tensor,
    *,
    norm: tuple[Tensor, Tensor],
    eps: float,
    interleaved: bool,
) -> tuple[()]:
    tokens, dim = keys.shape
    assert keys.is_contiguous() and cache.is_contiguous() and cache.shape[3] == dim
    head = _Head(dim, padded_width(dim), angles.shape[-1], interleaved)
    tensors = (keys, angles, slots, cache, *norm)
    launch(_store_index_keys, (tokens,), *tensors, float(eps), head, num_warps=1)
    return ()


def _tiles(width: int, itemsize: int, programs: int) -> tuple[int, int]:
    """The keys in a tile, and the stages. The page table's load takes half of those."""
    if itemsize == 4:  # no tensor cores
        return 32, 2
    gpu, keys = current_gpu(), min(128, 16384 // width)
    if not gpu.large_shared_memory:
        return max(16, keys // 2), 3
    return keys, 5 if programs <= gpu.sms else 3  # with three, two programs share an SM


def choose(
    queries: Tensor,
    weights: Tensor,
    angles: Tensor,
    cache: Tensor,
    lookup: Lookup,
    *,
    top_k: int,
    interleaved: bool,
) -> Tensor:
    tokens, heads, dim = queries.shape
    assert all(tensor.is_contiguous() for tensor in (queries, weights, cache))
    split_tokens = min(tokens, SPLIT_TOKENS)
    shortlists = tokens + split_tokens * (SPLITS - 1)
    programs = min(PROGRAMS, shortlists)
    keys, stages = _tiles(padded_width(dim), queries.itemsize, programs)
    round_keys = cdiv((ROOM - 1) * top_k, keys) * keys
    block = min(2048, next_power_of_2(top_k + round_keys))
    alone = programs <= current_gpu().sms  # each program has an SM to itself
    # Short splits drop no keys, which leaves more to merge. Only few rows get threads for that.
    least_span = keys if few_rows(tokens) else cdiv(2 * top_k, keys) * keys
    search = _Search(
        dim=dim,
        width=padded_width(dim),
        pairs=angles.shape[-1],
        interleaved=interleaved,
        heads=heads,
        head_block=padded_width(heads),
        page=lookup.page_size,
        top_k=top_k,
        keys=keys,
        round_keys=round_keys,
        least_span=least_span,
        splits=SPLITS,
        block=block,
        held=block * (4 if alone else 1),
    )

    def integers(*shape: int) -> Tensor:
        return queries.new_empty(shape, dtype=torch.int32)

    scratch, chosen = integers(programs, 2, top_k + round_keys), integers(tokens, top_k)
    listed = integers(shortlists, top_k), integers(shortlists, top_k)
    tensors = (queries, weights, angles, cache, *lookup[:3], scratch, *listed)
    numbers = (lookup.pages.stride(0), weights.shape[1], split_tokens, shortlists)
    launch(_shortlist, (programs,), *tensors, *numbers, search, num_warps=8, num_stages=stages)
    merged = (lookup.positions, *listed, chosen, split_tokens)
    share = min(block, padded_width(top_k))
    held, warps = 2 * block, 4
    if few_rows(tokens):
        held, warps = next_power_of_2(SPLITS) * share, 16
    shared = few_rows(tokens) and alone and top_k <= share  # idle SMs help with the copying
    sizes = (share, held, share) if shared else (held // 4, held, 0)
    grid = (tokens, SPLITS if shared else 1)
    launch(_merge_shortlists, grid, *merged, *sizes, search, num_warps=warps)
    return chosen


def slots_of(chosen: Tensor, lookup: Lookup) -> Tensor:
    tokens, top_k = chosen.shape
    slots, block = torch.empty_like(chosen), min(1024, padded_width(top_k))
    tensors = (chosen, lookup.rows, lookup.pages, slots)
    sizes = (lookup.pages.stride(0), top_k, lookup.page_size, block)
    launch(_chosen_slots, (tokens, cdiv(top_k, block)), *tensors, *sizes)
    return slots
