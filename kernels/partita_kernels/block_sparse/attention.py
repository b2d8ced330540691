"""Attention over chosen blocks. The query heads of one KV head are the rows of a tile."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.indexer.reference import Lookup
from partita_kernels.launch import await_inputs, invariant, launch, padded_width, within
from partita_kernels.operands import cdiv, next_power_of_2

# So few tokens cannot fill the GPU, and their blocks are divided. The layer's spec repeats these.
SPLIT_TOKENS, PARTS = 64, 8
POOLED_TILE_BYTES = 16384  # of keys; with their values and three stages, that fits every GPU


@dataclass(frozen=True)
class _Shape:
    kv_heads: int
    group: int  # query heads a KV head
    rows: int  # `group`, padded
    dim: int
    width: int  # `dim`, padded
    page: int
    block: int
    top_k: int
    keys: int  # read at once
    parts: int
    split: bool
    pooled: bool  # as in `attend_groups`: a tile then gathers several blocks


# Causal attention of one token's group of heads, over one part of its chosen blocks.
#
#   queries [T, heads, dim], keys and values [pages, kv_heads, page, dim]  contiguous
#   chosen  [T, kv_heads, top_k]  of which the first min(top_k, own block + 1) count
#           or if pooled [T, top_k], of which the first min(top_k, complete blocks) do
#   out     [T, heads, parts, dim]; log_sums [T, heads, parts], or None without a split
#
# Grid: (T, kv_heads, parts). A part with no blocks gives zeros, and a log sum of -inf.
@triton.jit(do_not_specialize=["row_pages"])
def _attend_blocks(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    row_pages: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    members, channels = tl.arange(0, S.rows), tl.arange(0, S.width)[None, :]
    heads = (token * S.kv_heads + kv_head) * S.group + members
    asked = within(members[:, None] < S.group, channels, S.dim)
    query = tl.load(queries + heads[:, None] * S.dim + channels, asked, 0.0)
    position = tl.load(positions + token)
    pages = page_table + tl.load(rows + token).to(tl.int64) * row_pages
    TILES: tl.constexpr = (S.block + S.keys - 1) // S.keys
    SHARE: tl.constexpr = (S.top_k + S.parts - 1) // S.parts
    if S.pooled:  # the chosen blocks' keys, and then the unfinished one's
        chosen += token * S.top_k
        complete = (position + 1) // S.block
        listed = tl.minimum(complete, S.top_k) * S.block
        count = listed + (position + 1) % S.block
        share = tl.cdiv(count, S.keys * S.parts)
        first, stop = part * share, tl.minimum((part + 1) * share, tl.cdiv(count, S.keys))
    else:
        chosen += (token * S.kv_heads + kv_head) * S.top_k
        blocks = tl.minimum((part + 1) * SHARE, tl.minimum(position // S.block + 1, S.top_k))
        first, stop = part * SHARE * TILES, blocks * TILES
    row_max = tl.full((S.rows,), float("-inf"), tl.float32)
    row_sum, mixed = tl.zeros((S.rows,), tl.float32), tl.zeros((S.rows, S.width), tl.float32)
    # A block's first key is always visible, so the row maximum is finite from the first tile on.
    for tile in range(first, stop):
        if S.pooled:
            entries = tile * S.keys + tl.arange(0, S.keys)
            groups = tl.load(chosen + entries // S.block, entries < listed, 0)
            places = tl.where(entries < listed, groups, complete) * S.block + entries % S.block
            live = entries < count
        else:
            offsets = tile % TILES * S.keys + tl.arange(0, S.keys)
            places = tl.load(chosen + tile // TILES) * S.block + offsets
            live = (offsets < S.block) & (places <= position)
        page = tl.load(pages + places // S.page, live, 0).to(tl.int64)
        lines = ((page * S.kv_heads + kv_head) * S.page + places % S.page)[:, None]
        held = within(live[:, None], channels, S.dim)
        key = tl.load(keys + lines * S.dim + channels, held, 0.0).to(query.dtype)
        value = tl.load(values + lines * S.dim + channels, held, 0.0).to(query.dtype)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        scores = tl.where(live[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        mixed = tl.dot(
            weights.to(query.dtype), value, mixed * decay[:, None], input_precision="ieee"
        )
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    row_sum, results = tl.maximum(row_sum, 1.0), heads * S.parts + part
    tl.store(out + results[:, None] * S.dim + channels, mixed / row_sum[:, None], asked)
    if S.split:
        tl.store(log_sums + results, row_max + tl.log(row_sum), members < S.group)


# Grid: (T * heads,). `parts` is a power of two.
@triton.jit
def _join_parts(
    partials: tl.tensor, log_sums: tl.tensor, out: tl.tensor, S: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, S.width)
    parts = head * S.parts + tl.arange(0, S.parts)
    logs = tl.load(log_sums + parts)
    weights = tl.exp(logs - tl.max(logs))
    each = tl.load(partials + parts[:, None] * S.dim + channels, channels[None, :] < S.dim, 0.0)
    mixed = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * S.dim + channels, mixed, channels < S.dim)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lookup: Lookup,
    *,
    block: int,
    scale: float,
) -> Tensor:
    return _attend(queries, (keys, values), chosen, lookup, block, scale, pooled=False)


def attend_groups(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lookup: Lookup,
    *,
    group: int,
    scale: float,
) -> Tensor:
    return _attend(queries, (keys, values), chosen, lookup, group, scale, pooled=True)


def _attend(
    queries: Tensor,
    caches: tuple[Tensor, Tensor],
    chosen: Tensor,
    lookup: Lookup,
    block: int,
    scale: float,
    *,
    pooled: bool,
) -> Tensor:
    (tokens, heads, dim), (keys, values) = queries.shape, caches
    kv_heads, top_k = keys.shape[1], chosen.shape[-1]
    assert chosen.shape[1:-1] == (() if pooled else (kv_heads,))
    assert all(tensor.is_contiguous() for tensor in (queries, keys, values, chosen))
    assert keys.shape[1:] == values.shape[1:] == (kv_heads, lookup.page_size, dim)
    split = tokens <= SPLIT_TOKENS and not invariant()
    tile = min(padded_width(block), cdiv(128, queries.itemsize))
    if pooled:
        tile = min(64, max(16, POOLED_TILE_BYTES // (padded_width(dim) * queries.itemsize)))
    shape = _Shape(
        kv_heads=kv_heads,
        group=heads // kv_heads,
        rows=padded_width(heads // kv_heads),
        dim=dim,
        width=padded_width(dim),
        page=lookup.page_size,
        block=block,
        top_k=top_k,
        keys=tile,
        parts=min(PARTS, next_power_of_2(top_k)) if split else 1,
        split=split,
        pooled=pooled,
    )
    out = queries.new_empty(tokens, heads * dim)
    partials, log_sums = out, None
    if split:
        partials = out.new_empty((tokens, heads, shape.parts, dim), dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:3])
    tensors = (queries, keys, values, chosen, *lookup[:3], partials, log_sums)
    numbers = (lookup.pages.stride(0), float(scale))
    launch(_attend_blocks, (tokens, kv_heads, shape.parts), *tensors, *numbers, shape, num_stages=3)
    if split:
        launch(_join_parts, (tokens * heads,), partials, log_sums, out, shape, num_warps=1)
    return out
