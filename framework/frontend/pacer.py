"""Bounds the rate of stream events, so that their cost leaves room for new requests."""

import asyncio

from framework.frontend.call import Call

# A lone stream gets each token at once; 256 streams get what they have gained about every 50 ms.
SECONDS_PER_EVENT = 150e-6
LONGEST_PAUSE = 0.1


class Pacer:
    def __init__(self) -> None:
        self.due: set[Call] = set()
        self._loop = asyncio.get_running_loop()
        self._resting = False

    def release(self) -> None:
        """Wake the streams that are due, now or when the pause after the last round ends."""
        if self._resting or not self.due:
            return
        for call in self.due:
            call.wake()
        pause = min(len(self.due) * SECONDS_PER_EVENT, LONGEST_PAUSE)
        self.due.clear()
        if pause >= 1e-3:  # the loop's timers are no finer
            self._resting = True
            # The pause starts once the woken streams have sent, however slow the core is.
            self._loop.call_soon(self._loop.call_later, pause, self._rested)

    def _rested(self) -> None:
        self._resting = False
        self.release()
