"""Pairs sorted by expert. A pair is one choice of one token: token * choices + choice."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.gemm.tiling import UNGROUPED_TOKENS
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import cdiv


class Grouping(NamedTuple):
    ids: Tensor  # [tokens, choices]
    counts: Tensor | None  # [experts]; None when pairs are not grouped
    members: Tensor | None  # [experts, tokens]: each expert's pairs, in order

    def row_tiles(self, experts: int, rows: int) -> int:
        """The most tiles of `rows` pairs that any choice of experts can fill."""
        tokens, pairs = len(self.ids), self.ids.numel()
        if self.counts is None:
            return pairs
        busy = min(experts, pairs)
        return min(busy + (pairs - busy) // rows, busy * cdiv(tokens, rows))


@triton.jit
def _pair_of(
    expert: tl.tensor, ids: tl.tensor, rows: tl.tensor, tokens: tl.tensor, CHOICES: tl.constexpr
) -> tl.tensor:
    """Each token's pair with this expert, or -1. One thread reads all of a token's choices."""
    if CHOICES & (CHOICES - 1) == 0:
        pairs = rows[:, None] * CHOICES + tl.arange(0, CHOICES)[None, :]
        chosen = tl.load(ids + pairs, rows[:, None] < tokens, -1)
        return tl.max(tl.where(chosen == expert, pairs, -1), 1)
    else:
        pair = tl.full(rows.shape, -1, tl.int32)
        for choice in tl.static_range(CHOICES):
            own = rows * CHOICES + choice
            pair = tl.where(tl.load(ids + own, rows < tokens, -1) == expert, own, pair)
        return pair


# List each expert's pairs, and set `cleared` [1 + experts] or None to zero.
# A token chooses an expert at most once. Grid: (experts,).
@triton.jit(do_not_specialize=["tokens"])
def _group(
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    cleared: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    found = 0
    for first in range(0, tokens, T):
        pair = _pair_of(expert, ids, first + tl.arange(0, T), tokens, CHOICES)
        ranks = tl.cumsum((pair >= 0).to(tl.int32), 0)
        tl.store(members + expert * tokens + found + ranks - 1, pair, pair >= 0)
        found += tl.max(ranks)
    tl.store(counts + expert, found)
    if cleared is not None:
        tl.store(cleared + 1 + expert, 0)
        tl.store(cleared, 0, expert == 0)


@triton.jit
def count_to_tile(
    tile: tl.tensor, counts: tl.tensor, experts: tl.tensor, E: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    candidates = tl.arange(0, E)
    sizes = tl.load(counts + candidates, candidates < experts, 0)
    tiles = tl.cdiv(sizes, M)
    passed = tl.cumsum(tiles, 0) <= tile
    # One reduction carries three sums: experts, their tiles and their rows.
    packed = 1 + (tiles.to(tl.int64) << 16) + (sizes.to(tl.int64) << 40)
    sums = tl.sum(tl.where(passed, packed, 0))
    place = (tile - (sums >> 16 & 0xFFFFFF).to(tl.int32)) * M
    return (sums & 0xFFFF).to(tl.int32), place, (sums >> 40).to(tl.int32) + place


@triton.jit
def find_tile(
    tile: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    E: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its first place among that expert's pairs, and its first sorted row.

    Without `counts`, a pair is a tile and its own sorted row. The expert may be out of range.
    """
    if counts is None:
        return tl.load(ids + tile), 0, tile
    else:
        return count_to_tile(tile, counts, experts, E, P.m)


def group_pairs(ids: Tensor, experts: int, cleared: Tensor | None = None) -> Grouping:
    tokens, choices = ids.shape
    assert ids.is_contiguous()
    if tokens <= UNGROUPED_TOKENS:
        return Grouping(ids, None, None)
    counts, members = ids.new_empty(experts), ids.new_empty(experts, tokens)
    block, warps = (32, 1) if tokens <= 32 else (256, 8) if tokens <= 512 else (2048, 16)
    sizes = (tokens, choices, block)
    launch(_group, (experts,), ids, counts, members, cleared, *sizes, num_warps=warps)
    return Grouping(ids, counts, members)
