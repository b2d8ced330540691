"""Calls that have arrived but have no sequences yet. An abort must reach these too."""

from collections.abc import Iterator
from contextlib import contextmanager


class Arrival:
    def __init__(self, waiting: set["Arrival"]) -> None:
        self._waiting = waiting
        # A call's names may be unknown until its body is read, so every aborted name is kept.
        self.aborted: set[str | None] = set()

    def was_aborted(self, *names: str) -> bool:
        return None in self.aborted or any(name and name in self.aborted for name in names)

    def end(self) -> None:
        self._waiting.discard(self)


class Arrivals:
    def __init__(self) -> None:
        self._waiting: set[Arrival] = set()

    @contextmanager
    def track(self) -> Iterator[Arrival]:
        self._waiting.add(arrival := Arrival(self._waiting))
        try:
            yield arrival
        finally:
            arrival.end()

    def abort(self, name: str | None) -> None:
        for arrival in self._waiting:
            arrival.aborted.add(name)
