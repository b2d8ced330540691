"""The requests that wait for a row, by priority and then by arrival."""

import heapq

from framework.scheduler.sequence import Sequence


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
