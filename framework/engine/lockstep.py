"""The step loop under dp_attention: each rank has its own requests, and all step together."""

import time
from collections import deque
from typing import Any, Protocol

from framework.engine.loop import Engine
from framework.protocol import Control
from framework.scheduler.step import Step

IDLE_POLL_SECONDS = 0.005  # an idle rank may be needed for another's new request


class Peers(Protocol):
    def share_numbers(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, every rank's value."""


class LockstepEngine(Engine):
    """Every turn has one all-gather, whatever this rank has to do, and nothing else waits for
    a peer. So the ranks cannot disagree about the next collective."""

    def __init__(self, peers: Peers, *rest: Any, **options: Any) -> None:
        super().__init__(*rest, **options)
        self._peers = peers
        self._controls: deque[Control] = deque()
        self._stepping = False  # whether any rank was at work in the last turn

    def turn(self) -> None:
        news = self._receive()
        batch = None if self._paused else self._scheduler.schedule()
        step = batch.step if batch else Step()
        drafts = [count - 1 for count in step.counts[: step.decodes] if count > 1]
        tokens, prefills, drafting, lengths, controls, in_flight = self._peers.share_numbers(
            total := sum(step.counts),
            total - sum(drafts) > len(step.counts),
            len(drafts),
            max(drafts, default=0),
            len(self._controls),
            len(self._in_flight),
        )
        self._stepping = any(tokens) or any(in_flight)
        step.agreed = max(tokens), any(prefills)
        step.agreed_drafts = max(drafting), max(lengths)
        if batch:
            self._launch(batch)
            self._retire(keep=self._steps_in_flight - 1)
        else:
            if any(tokens):
                self._executor.forward(step)
            if self._in_flight:
                self._retire(keep=len(self._in_flight) - 1)
            elif news or time.monotonic() >= self._heartbeat_due:
                self._report()
        for _ in range(min(controls)):
            super()._control(self._controls.popleft())

    def _control(self, command: Control) -> None:
        """It runs once every rank has heard of it. Until then, the loop goes on stepping."""
        self._controls.append(command)

    def _receive_timeout(self) -> float:
        return 0.0 if self._stepping else min(super()._receive_timeout(), IDLE_POLL_SECONDS)
