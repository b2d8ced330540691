"""Copying each expert's tokens side by side, since the copy engine cannot gather them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.gemm.grouping import Grouping, count_to_tile
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import next_power_of_2

PROGRAM_VALUES = 16384


class Sorted(NamedTuple):
    """Pairs in the order of their experts."""

    x: Tensor  # [pairs, hidden]
    tiles: Tensor  # [most tiles, 3]: the expert, the first row, and the expert's rows from there on
    pairs: Tensor
    weights: Tensor


# Grid: (tiles, M / R). `x` is contiguous.
@triton.jit(do_not_specialize=["tokens"])
def _sort_rows(
    x: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    pair_weights: tl.tensor,
    results: tl.tuple,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    E: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    M: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    out, tiles, sorted_pairs, sorted_weights = results
    tile, skipped = tl.program_id(0), tl.program_id(1) * R
    await_inputs(OVERLAP)
    expert, place, first = count_to_tile(tile, counts, EXPERTS, E, M)
    count = tl.where(expert < EXPERTS, tl.load(counts + expert, expert < EXPERTS, 0) - place, 0)
    if skipped == 0:
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, first)
        tl.store(tiles + 3 * tile + 2, count)
    if skipped < count:
        lanes, columns = skipped + tl.arange(0, R), tl.arange(0, C)[None, :]
        live = lanes < count
        pairs = tl.load(members + expert * tokens + place + lanes, live, 0)
        tl.store(sorted_pairs + first + lanes, pairs, live)
        tl.store(sorted_weights + first + lanes, tl.load(pair_weights + pairs, live), live)
        inside = live[:, None] & (columns < WIDTH)
        values = tl.load(x + (pairs // CHOICES).to(tl.int64)[:, None] * WIDTH + columns, inside)
        tl.store(out + (first + lanes).to(tl.int64)[:, None] * WIDTH + columns, values, inside)


def sort_rows(x: Tensor, grouping: Grouping, weights: Tensor, tile_rows: int) -> Sorted:
    assert grouping.counts is not None and x.is_contiguous() and weights.is_contiguous()
    (tokens, choices), experts, width = grouping.ids.shape, len(grouping.counts), x.shape[1]
    pairs, columns = tokens * choices, next_power_of_2(width)
    found = Sorted(
        x.new_empty(pairs, width),
        grouping.ids.new_empty(grouping.row_tiles(experts, tile_rows), 3),
        grouping.ids.new_empty(pairs),
        weights.new_empty(pairs),
    )
    rows = max(1, min(tile_rows, PROGRAM_VALUES // columns))
    launch(
        _sort_rows,
        (len(found.tiles), tile_rows // rows),
        *(x, grouping.counts, grouping.members, weights, tuple(found), tokens),
        *(experts, next_power_of_2(experts), choices, width, tile_rows, rows, columns),
        num_warps=8,
    )
    return found
