"""Scheduling each step late, so that it takes in the requests that arrive meanwhile."""

import time
from collections import deque

from framework.scheduler.step import PendingResult, StepResult

TURNS = 4
SHORTEST_PAUSE, LONGEST_PAUSE = 0.001, 0.005  # seconds


class Pacer:
    """Sleeps before scheduling, for half the time that the host would wait for the device."""

    def __init__(self) -> None:
        self._spare: deque[float] = deque(maxlen=TURNS)  # seconds in each of the last turns
        self._paused = self._waited = 0.0

    def wait_for(self, pending: PendingResult) -> StepResult:
        started = time.monotonic()
        result = pending.wait()
        self._waited += time.monotonic() - started
        return result

    def pause(self) -> None:
        """End a turn that has left the device a step to run."""
        # A pause with no wait after it was too long, and none of it counts as spare.
        self._spare.append(self._waited + min(self._paused, self._waited))
        seconds = min(min(self._spare) / 2, LONGEST_PAUSE)
        self._paused, self._waited = seconds if seconds >= SHORTEST_PAUSE else 0.0, 0.0
        if self._paused:
            time.sleep(self._paused)

    def forget(self) -> None:
        """The steps to come may be nothing like those so far."""
        self._paused = self._waited = 0.0
