"""An exact top-k inside one program, over a list of any length in global memory."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def ranks_of(scores: tl.tensor) -> tl.tensor:
    """int32 that are ordered as these float32 are. Both zeros give 0, and NaN has a place too."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _threshold(
    held: tl.tensor, ranks: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The lowest rank to keep, found by bisection, and how many that equal it may stay."""
    HELD: tl.constexpr = held.shape[0]
    lanes = tl.arange(0, BLOCK)
    floor, beyond = tl.full((), LOWEST, tl.int64), tl.full((), 2**31, tl.int64)
    if (count > TOP_K) & (count <= HELD):
        floor = tl.min(tl.where(tl.arange(0, HELD) < count, held, 2**31 - 1)).to(tl.int64)
        beyond = tl.max(held).to(tl.int64) + 1
    reached, above = count, tl.full((), 0, tl.int32)
    while (beyond - floor > 1) & (reached > TOP_K):
        middle = (floor + beyond) >> 1
        found = tl.sum((held >= middle.to(tl.int32)).to(tl.int32))
        if count > HELD:
            tally = tl.zeros((BLOCK,), tl.int32)
            for first in range(HELD, count, BLOCK):
                rank = tl.load(ranks + first + lanes, first + lanes < count, LOWEST)
                tally += (rank >= middle.to(tl.int32)).to(tl.int32)
            found += tl.sum(tally)
        enough = found >= TOP_K
        floor, beyond = tl.where(enough, middle, floor), tl.where(enough, beyond, middle)
        reached, above = tl.where(enough, found, reached), tl.where(enough, above, found)
    return floor.to(tl.int32), TOP_K - above


@triton.jit
def keep_best(
    ranks: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    kept_ranks: tl.tensor,
    kept_ids: tl.tensor,
    share: tl.tuple,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Copy the min(count, TOP_K) entries of highest rank, in their order; the first of equals.

    `kept_ranks` may be None. The lists must not overlap, and BLOCK is less than 2**15. The first
    HELD ranks stay in registers. If those are all, programs may each copy a `share` of the list.
    """
    places = tl.arange(0, HELD)
    held = tl.load(ranks + places, (places < count) & (count > TOP_K), LOWEST)
    floor, most_ties = _threshold(held, ranks, count, TOP_K, BLOCK)
    begin, end, lanes = 0, count, tl.arange(0, BLOCK)
    higher, ties = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    if share is not None:
        begin, end = share[0], tl.minimum(share[1], count)
        higher = tl.sum(((held > floor) & (places < begin)).to(tl.int32))
        ties = tl.sum(((held == floor) & (places < begin)).to(tl.int32))
    for first in range(begin, end, BLOCK):
        inside = first + lanes < end
        rank = tl.load(ranks + first + lanes, inside, LOWEST)
        is_higher, is_tie = rank > floor, inside & (rank == floor)
        both = is_higher.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # two counts in one scan
        before, total = tl.cumsum(both, 0) - both, tl.sum(both)
        ties_before = ties + (before >> 16)
        kept = is_higher | (is_tie & (ties_before < most_ties))
        targets = higher + (before & 0xFFFF) + tl.minimum(ties_before, most_ties)
        tl.store(kept_ids + targets, tl.load(ids + first + lanes, inside, 0), kept)
        if kept_ranks is not None:
            tl.store(kept_ranks + targets, rank, kept)
        higher, ties = higher + (total & 0xFFFF), ties + (total >> 16)
