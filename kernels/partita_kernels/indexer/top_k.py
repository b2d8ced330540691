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
    ranks: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr, HELD: tl.constexpr
) -> tl.tuple:
    """The lowest rank to keep, found by bisection, and how many that equal it may stay."""
    lanes, first_lanes = tl.arange(0, BLOCK), tl.arange(0, HELD)
    held = tl.load(ranks + first_lanes, (first_lanes < count) & (count > TOP_K), LOWEST)
    floor, step = tl.full((), LOWEST, tl.int64), tl.full((), 2**31, tl.int64)
    reached, above = count, tl.full((), 0, tl.int32)
    while (step > 0) & (reached > TOP_K):
        trial = (floor + step).to(tl.int32)
        found = tl.sum((held >= trial).to(tl.int32))
        if count > HELD:
            tally = tl.zeros((BLOCK,), tl.int32)
            for first in range(HELD, count, BLOCK):
                rank = tl.load(ranks + first + lanes, first + lanes < count, LOWEST)
                tally += (rank >= trial).to(tl.int32)
            found += tl.sum(tally)
        enough = found >= TOP_K
        floor = tl.where(enough, floor + step, floor)
        reached, above = tl.where(enough, found, reached), tl.where(enough, above, found)
        step = step >> 1
    return floor.to(tl.int32), TOP_K - above


@triton.jit
def keep_best(
    ranks: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    kept_ranks: tl.tensor,
    kept_ids: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr = None,
) -> None:
    """Copy the min(count, TOP_K) entries of highest rank, in their order; the first of equals.

    `kept_ranks` may be None. The lists must not overlap, and BLOCK is less than 2**15.
    The first HELD ranks, or else BLOCK, stay in registers for the search.
    """
    floor, most_ties = _threshold(ranks, count, TOP_K, BLOCK, BLOCK if HELD is None else HELD)
    lanes = tl.arange(0, BLOCK)
    higher, ties = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, count, BLOCK):
        inside = first + lanes < count
        rank = tl.load(ranks + first + lanes, inside, LOWEST)
        is_higher, is_tie = rank > floor, inside & (rank == floor)
        both = is_higher.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # two counts in one scan
        before, total = tl.cumsum(both, 0) - both, tl.sum(both)
        ties_before = ties + (before >> 16)
        kept = is_higher | (is_tie & (ties_before < most_ties))
        places = higher + (before & 0xFFFF) + tl.minimum(ties_before, most_ties)
        tl.store(kept_ids + places, tl.load(ids + first + lanes, inside, 0), kept)
        if kept_ranks is not None:
            tl.store(kept_ranks + places, rank, kept)
        higher, ties = higher + (total & 0xFFFF), ties + (total >> 16)
