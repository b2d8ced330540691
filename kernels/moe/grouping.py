"""Pairs sorted by expert. A pair is one choice of one token: token * choices + choice."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernels.gemm.tiling import UNGROUPED_TOKENS
from kernels.launch import await_inputs, launch, warps_for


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
        return min(busy + (pairs - busy) // rows, busy * triton.cdiv(tokens, rows))


# List each expert's pairs. A token chooses an expert at most once. Grid: (experts,).
@triton.jit(do_not_specialize=["pairs", "tokens"])
def _group(
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    found = 0
    for first in range(0, pairs, C):
        pair = first + tl.arange(0, C)
        mine = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * tokens + found + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        found += tl.sum(mine)
    tl.store(counts + expert, found)


@triton.jit
def _count_to_tile(
    tile: tl.tensor, counts: tl.tensor, experts: tl.tensor, E: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    candidates = tl.arange(0, E)
    sizes = tl.load(counts + candidates, candidates < experts, 0)
    tiles = tl.cdiv(sizes, P.m)
    passed = tl.cumsum(tiles, 0) <= tile
    # One reduction carries three sums: experts, their tiles and their rows.
    packed = 1 + (tiles.to(tl.int64) << 16) + (sizes.to(tl.int64) << 40)
    sums = tl.sum(tl.where(passed, packed, 0))
    place = (tile - (sums >> 16 & 0xFFFFFF).to(tl.int32)) * P.m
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
        return _count_to_tile(tile, counts, experts, E, P)


def group_pairs(ids: Tensor, experts: int) -> Grouping:
    tokens, pairs = len(ids), ids.numel()
    assert ids.is_contiguous()
    if tokens <= UNGROUPED_TOKENS:
        return Grouping(ids, None, None)
    counts, members = ids.new_empty(experts), ids.new_empty(experts, tokens)
    block = 512 if pairs <= 512 else 4096
    warps = warps_for(block, per_thread=8)
    launch(_group, (experts,), ids, counts, members, pairs, tokens, block, num_warps=warps)
    return Grouping(ids, counts, members)
