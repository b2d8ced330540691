"""Documents in the order of their scores."""

import math
from dataclasses import dataclass

from framework.frontend.checks import check_range


@dataclass(frozen=True, kw_only=True, slots=True)
class Ranked:
    index: int  # among the documents as they were given
    score: float
    document: str


def check_top_n(top_n: int | None) -> None:
    if top_n is not None:
        check_range("top_n", top_n, 0, math.inf)


def ranked(documents: list[str], scores: list[float], top_n: int | None) -> list[Ranked]:
    """The best first. A `top_n` of 0 keeps all, as vLLM's clients expect."""
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: top_n or None]
    return [Ranked(index=at, score=scores[at], document=documents[at]) for at in order]
