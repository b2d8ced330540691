"""Which expert goes into which slot of which rank, from the tokens that each was sent."""

import heapq
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from framework.architecture import Architecture
from framework.control import ExpertCounts
from framework.errors import ConfigError

Placement = list[list[int]]  # [rank][slot]: an expert
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class CountsFile(msgspec.Struct):
    """What /expert_counts returns."""

    counts: list[list[Count]]


def in_order(experts: int, ranks: int, slots: int) -> Placement:
    """Neighbours stay together, as grouped routing likes. Spare slots repeat the first experts."""
    return [[(rank * slots + at) % experts for at in range(slots)] for rank in range(ranks)]


def balanced(counts: Sequence[int], ranks: int, slots: int) -> Placement:
    """Spare slots go to the busiest experts; then the heaviest copies go to the lightest ranks."""
    if not any(counts):
        return in_order(len(counts), ranks, slots)
    copies = [1] * len(counts)
    busiest = [(-float(count), expert) for expert, count in enumerate(counts)]
    heapq.heapify(busiest)
    for _ in range(ranks * slots - len(counts)):
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(busiest, (-counts[expert] / copies[expert], expert))

    placement: Placement = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for expert in sorted(range(len(counts)), key=lambda e: -counts[e] / copies[e]):
        for _ in range(copies[expert]):
            free = (rank for rank in range(ranks) if len(placement[rank]) < slots)
            rank = min(free, key=lambda r: (expert in placement[r], loads[r]))
            placement[rank].append(expert)
            loads[rank] += counts[expert] / copies[expert]
    return placement


def with_fewest_moves(old: Sequence[int], new: Sequence[int]) -> list[int]:
    """One rank's `new` experts, with those that it already holds left in their slots."""
    arriving, kept = list(new), []
    for expert in old:
        kept.append(expert in arriving)
        if kept[-1]:
            arriving.remove(expert)
    return [expert if stays else arriving.pop() for expert, stays in zip(old, kept, strict=True)]


def imbalance(counts: ExpertCounts, placements: Sequence[Placement]) -> float:
    """The busiest rank's tokens over the mean, summed over layers. 1 is perfectly even."""
    busiest = mean = 0.0
    for tokens, placement in zip(counts, placements, strict=True):
        copies = Counter(expert for rank in placement for expert in rank)
        busiest += max(sum(tokens[e] / copies[e] for e in rank) for rank in placement)
        mean += sum(tokens) / len(placement)
    return busiest / mean if mean else 1.0


def why_unusable(counts: ExpertCounts, architecture: Architecture) -> str | None:
    sizes = [moe.experts for moe in architecture.moe_layers]
    if list(map(len, counts)) == sizes:
        return None
    return (
        f"must hold {len(sizes)} lists of {max(sizes, default=0)} numbers, one for each MoE layer"
    )


def read_counts(path: str, architecture: Architecture) -> ExpertCounts:
    key = f"parallel.expert_counts={path}"
    try:
        saved = json.loads(Path(path).expanduser().read_bytes())  # json detects the encoding
        counts = msgspec.convert(saved, CountsFile, strict=False).counts  # 7.0 is 7
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{key}: {cause}; name a file saved from /expert_counts") from None
    if why := why_unusable(counts, architecture):
        raise ConfigError(f"{key} is for another model: its counts {why}")
    return counts
