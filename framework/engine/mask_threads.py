"""A step's masks are made side by side when one thread would outlast the forward pass."""

import os
from concurrent.futures import ThreadPoolExecutor

from framework.scheduler.sequence import Constraint

MOST_THREADS = 6  # llguidance gives up the GIL, but a tenth of a mask's work still needs it
# Below these, for one mask and for all of them, waking a thread takes longer than it saves.
LEAST_SECONDS, LEAST_TOTAL_SECONDS = 40e-6, 1e-3

Lookahead = tuple[Constraint, list[int]]  # a grammar, and the tokens that it may be about to take


class MaskThreads:
    def __init__(self) -> None:
        self._count = min(MOST_THREADS, len(os.sched_getaffinity(0)))
        self._pool = ThreadPoolExecutor(self._count, thread_name_prefix="masks")

    def prepare(self, paths: list[Lookahead]) -> None:
        """Make the slow masks ahead of time. Each constraint keeps those made here, and makes the
        rest when asked for them."""
        slow = [path for path in paths if path[0].seconds > LEAST_SECONDS]
        total = sum(constraint.seconds * len(tokens) for constraint, tokens in slow)
        count = min(self._count, len(slow))
        if count > 1 and total > LEAST_TOTAL_SECONDS:
            others = [self._pool.submit(_follow, slow[at::count]) for at in range(1, count)]
            _follow(slow[::count])
            for other in others:
                other.result()


def _follow(paths: list[Lookahead]) -> None:
    for constraint, tokens in paths:
        constraint.masks_along(tokens)
