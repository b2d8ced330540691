"""Telling a rank that is stuck from one whose start is only slow."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from framework.processes import waits_for_others
from framework.protocol import Waiting

# Idle threads of CUDA and NCCL use a little of each, so less than this is no progress.
LEAST_CPU_SHARE, LEAST_BYTES = 0.02, 1 << 16


@contextmanager
def reporting_waits(send: Callable[[Waiting], None], seconds: float) -> Iterator[None]:
    """In a rank: say at intervals that it waits for another."""
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(seconds):
            if waits_for_others.is_set():
                send(Waiting())

    thread = threading.Thread(target=report, name="waits", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class Activity:
    """Whether a process or its children compute, read, write or map memory. The system is asked,
    since a heartbeat thread would go on while a load hangs, and would stop during an import."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last = self._read()
        self._read_at = self._active_at = time.monotonic()

    def note_wait(self) -> None:
        self._active_at = time.monotonic()

    def idle_seconds(self) -> float:
        now, found = time.monotonic(), self._read()
        cpu, moved, wakes = (abs(new - old) for new, old in zip(found, self._last, strict=True))
        if cpu > LEAST_CPU_SHARE * (now - self._read_at) or moved >= LEAST_BYTES or wakes:
            self._last, self._read_at, self._active_at = found, now, now
        return now - self._active_at

    def _read(self) -> tuple[float, float, float]:
        """CPU seconds, bytes, and the main thread's wakes: it may be polling a library's lock."""
        cpu = moved = wakes = 0.0
        with suppress(psutil.Error):
            rank = psutil.Process(self._pid)
            for process in (rank, *rank.children(recursive=True)):
                cpu += sum(process.cpu_times()[:4])
                moved += process.memory_info().rss
                with suppress(AttributeError, psutil.Error):  # some sandboxes keep no such counts
                    counters = process.io_counters()
                    moved += counters.read_chars + counters.write_chars
            with suppress(NotImplementedError):
                wakes = rank.num_ctx_switches().voluntary
        return cpu, moved, wakes
