"""The requests that wait for a row, by priority and then by arrival."""

import heapq
from collections.abc import Callable

from framework.scheduler.sequence import Sequence

CANDIDATES = 32  # of the oldest; looking at them all would make a step's cost grow with the queue
TOKENS_A_TURN = 256  # each time that it is passed over counts as so many cached tokens
OVERDUE = -(2**31) + 1  # the priority after too long a wait; only a health probe's is lower


class WaitingQueue:
    def __init__(self) -> None:
        self._sequences: dict[tuple[int, int], Sequence] = {}
        self._heap: list[tuple[int, int]] = []  # may also hold turns of removed sequences

    def __len__(self) -> int:
        return len(self._sequences)

    def push(self, sequence: Sequence) -> None:
        self._sequences[sequence.turn] = sequence
        heapq.heappush(self._heap, sequence.turn)

    def first(self) -> Sequence:
        while self._heap[0] not in self._sequences:
            heapq.heappop(self._heap)
        return self._sequences[self._heap[0]]

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.turn]
        if self._heap[0] == sequence.turn:
            heapq.heappop(self._heap)
        elif len(self._heap) > 2 * len(self._sequences):
            self._heap = sorted(self._sequences)

    def promote(self, sequence: Sequence) -> None:
        priority, arrival = sequence.turn
        if priority > OVERDUE:
            self.remove(sequence)
            sequence.turn = (OVERDUE, arrival)
            self.push(sequence)


class LongestPrefixQueue(WaitingQueue):
    """Of those with the best priority, the one with the most tokens in the cache goes first."""

    def __init__(self, cached_tokens: Callable[[Sequence], int]) -> None:
        super().__init__()
        self._cached_tokens = cached_tokens
        self._candidates: list[Sequence] = []
        self._chosen: Sequence | None = None  # kept while it waits for room

    def push(self, sequence: Sequence) -> None:
        super().push(sequence)
        self._chosen = None

    def first(self) -> Sequence:
        if self._chosen is None:
            self._candidates = self._oldest()
            self._chosen = max(
                self._candidates,
                key=lambda each: self._cached_tokens(each) + each.passed_over * TOKENS_A_TURN,
            )
        return self._chosen

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        if sequence is self._chosen:
            self._chosen = None
            for other in self._candidates:
                other.passed_over += other.turn < sequence.turn

    def _oldest(self) -> list[Sequence]:
        first = super().first()
        if (priority := first.turn[0]) == OVERDUE:
            return [first]
        oldest: dict[tuple[int, int], Sequence] = {}
        while self._heap and self._heap[0][0] == priority and len(oldest) < CANDIDATES:
            if (turn := heapq.heappop(self._heap)) in self._sequences:
                oldest[turn] = self._sequences[turn]
        for turn in oldest:
            heapq.heappush(self._heap, turn)
        return list(oldest.values())
