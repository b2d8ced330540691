"""Choosing blocks. A program keeps only the best so far, so no workspace grows with the context.

An entry of a list is an int64: a score's rank, and below it the block, counted down so that the
earliest of equal scores is the greatest. No two entries of a list are equal.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.block_sparse import reference
from partita_kernels.block_sparse.reference import Budget
from partita_kernels.gpu import current_gpu
from partita_kernels.indexer.reference import Lookup
from partita_kernels.indexer.top_k import ranks_of
from partita_kernels.launch import await_inputs, launch, padded_width, within
from partita_kernels.operands import next_power_of_2

# The programs that share a token's keys. The layer's spec repeats these, to count the workspace.
SPLITS, FEW_TOKENS, SPLITS_OF_FEW = 8, 32, 64
NO_BLOCK = tl.constexpr(reference.NO_BLOCK)
HIGHEST = tl.constexpr(2**31 - 1)
EMPTY, FULL = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)  # below and above every entry


@dataclass(frozen=True)
class _Search:
    heads: int
    head_block: int  # `heads`, padded
    dim: int
    width: int  # `dim`, padded
    page: int
    block: int
    keys: int  # `block`, padded
    top_k: int
    entries: int  # `top_k`, padded
    local: int
    tile: int  # the most tokens that read their keys together
    splits: int


# lists[t, h, s] = the best top_k blocks of split s, for each token with more blocks than that.
#
#   queries  [T, heads, dim], cache [slots, dim], lists [T, heads, splits, top_k]  contiguous
#
# Grid: (T, splits). Adjacent tokens of one request, within a tile, all fall to the first one's
# programs, and the others' programs do nothing. So no work list is needed.
@triton.jit(do_not_specialize=["row_pages"])
def _score_blocks(
    queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    lists: tl.tensor,
    row_pages: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    first, split = tl.program_id(0), tl.program_id(1)
    row, lanes = tl.load(rows + first), tl.arange(0, S.tile * S.head_block)
    leads = tl.load(rows + first - 1, first % S.tile > 0, -1) != row
    tokens, heads = first + lanes // S.head_block, lanes % S.head_block
    end = tl.minimum(first - first % S.tile + S.tile, tl.num_programs(0))
    end = tl.min(tl.where(tl.load(rows + tokens, tokens < end, -1) == row, end, tokens))
    asks = (tokens < end) & (heads < S.heads)
    own = tl.load(positions + tokens, asks, 0)
    last = tl.max(own)
    if leads & (last >= S.top_k * S.block):
        lines, channels = tokens.to(tl.int64) * S.heads + heads, tl.arange(0, S.width)[None, :]
        asked = within(asks[:, None], channels, S.dim)
        query = tl.load(queries + lines[:, None] * S.dim + channels, asked, 0.0)
        pages, offsets = page_table + row.to(tl.int64) * row_pages, tl.arange(0, S.keys)
        columns = tl.arange(0, S.entries)[None, :]
        best = tl.where(columns < S.top_k, columns.to(tl.int64) + EMPTY, FULL)
        best = tl.broadcast_to(best, (S.tile * S.head_block, S.entries))
        for block in range(split, last // S.block + 1, S.splits):
            places = block * S.block + offsets
            live = (offsets < S.block) & (places <= last)
            page = tl.load(pages + places // S.page, live, 0).to(tl.int64)
            slots = (page * S.page + places % S.page)[:, None]
            held = within(live[:, None], channels, S.dim)
            keys = tl.load(cache + slots * S.dim + channels, held, 0.0)
            scores = tl.dot(query, keys.to(query.dtype).T, input_precision="ieee")
            seen = live[None, :] & (places[None, :] <= own[:, None])
            ranks = ranks_of(tl.max(tl.where(seen, scores, float("-inf")), 1))
            behind = own // S.block - block
            ranks = tl.where(behind < S.local, HIGHEST, ranks).to(tl.int64)
            entry = tl.where(behind >= 0, (ranks << 32) + (HIGHEST - block), EMPTY)[:, None]
            worst = tl.min(best, 1, keep_dims=True)
            best = tl.where((best == worst) & (entry > worst), entry, best)
        listed = lists + (lines[:, None] * S.splits + split) * S.top_k + columns
        tl.store(listed, best, asks[:, None] & (columns < S.top_k))


# chosen[t, h] = the best top_k of its lists, ascending, or all of its blocks. Grid: (T, heads).
@triton.jit
def _merge_blocks(
    positions: tl.tensor,
    lists: tl.tensor,
    chosen: tl.tensor,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    line = tl.program_id(0).to(tl.int64) * S.heads + tl.program_id(1)
    own, columns = tl.load(positions + tl.program_id(0)) // S.block, tl.arange(0, S.entries)
    blocks, places = tl.where(columns <= own, columns, NO_BLOCK), columns
    if own >= S.top_k:
        lanes = tl.arange(0, S.splits * S.entries)
        listed = lists + line * S.splits * S.top_k + lanes
        entries = tl.load(listed, lanes < S.splits * S.top_k, EMPTY)
        blocks = tl.full((S.entries,), HIGHEST, tl.int32)
        for column in range(S.top_k):
            best = tl.max(entries)
            entries = tl.where(entries == best, EMPTY, entries)
            blocks = tl.where(columns == column, HIGHEST - (best & HIGHEST).to(tl.int32), blocks)
        places = tl.sum((blocks[None, :] < blocks[:, None]).to(tl.int32), 1)
    tl.store(chosen + line * S.top_k + places, blocks, columns < S.top_k)


def choose(queries: Tensor, cache: Tensor, lookup: Lookup, budget: Budget) -> Tensor:
    tokens, heads, dim = queries.shape
    assert queries.is_contiguous() and cache.is_contiguous() and cache.shape[3] == dim
    head_block = next_power_of_2(heads)
    tensor_cores = queries.itemsize == 2
    search = _Search(
        heads=heads,
        head_block=head_block,
        dim=dim,
        width=padded_width(dim),
        page=lookup.page_size,
        block=budget.block,
        keys=padded_width(budget.block),
        top_k=budget.top_k,
        entries=next_power_of_2(budget.top_k),
        local=budget.local,
        # One size for every step, so that no batch changes a score's bits.
        tile=max(1, (64 if tensor_cores else 16) // head_block),
        splits=SPLITS_OF_FEW if tokens <= FEW_TOKENS else SPLITS,
    )
    lists = queries.new_empty((tokens, heads, search.splits, budget.top_k), dtype=torch.int64)
    chosen = queries.new_empty((tokens, heads, budget.top_k), dtype=torch.int32)
    stages = (3 if current_gpu().large_shared_memory else 2) if tensor_cores else 1
    inputs = (queries, cache, *lookup[:3], lists, lookup.pages.stride(0))
    launch(_score_blocks, (tokens, search.splits), *inputs, search, num_stages=stages)
    launch(_merge_blocks, (tokens, heads), lookup.positions, lists, chosen, search)
    return chosen
