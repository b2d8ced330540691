"""One caller's request as it runs: its choices, and the wait for their output."""

import asyncio
import sys
import time
from collections.abc import Sequence

from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import CallError
from framework.frontend.gate import Admitted
from framework.frontend.stops import StopBudget
from framework.frontend.tokenizer import Tokenizer


class Call:
    """Output gathers in the choices until it is read, so a slow reader gets larger deltas."""

    def __init__(
        self,
        name: str,
        admitted: Sequence[Admitted],
        tokenizer: Tokenizer | None,
        arrived: float,
        stop_budget: StopBudget,
    ) -> None:
        self.name = name
        self.arrived, self.queued_at = arrived, time.monotonic()
        samples = (each for each in admitted for _ in range(each.job.params.n))
        self.choices = [
            Choice(self, index, each, tokenizer, stop_budget) for index, each in enumerate(samples)
        ]
        self.running = len(self.choices)
        self.streamed = False
        self.reads = 0
        self.error: CallError | None = None
        self.unread: list[Choice[Call]] = []
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def over(self) -> bool:
        """Whether a stream has nothing more to read."""
        return not self.running and not self.unread and not self.error

    def token_counts(self) -> tuple[int, int]:
        """The prompt tokens and the output tokens. A prompt counts once, whatever `n` is."""
        prompts = {id(choice.admitted): len(choice.prompt) for choice in self.choices}
        return sum(prompts.values()), sum(len(choice.tokens) for choice in self.choices)

    async def wait(self) -> None:
        """Wait until a stream has something to read. Raises the call's error, if it fails."""
        self.streamed = True
        while not self.unread and not self.error:
            await self._sleep()
        if self.error:
            raise self.error

    def read(self, most: int = sys.maxsize) -> list[Delta]:
        self.reads += 1
        unread, self.unread = self.unread[:most], self.unread[most:]
        return [choice.read() for choice in unread]

    async def collect(self) -> list[Delta]:
        """Each choice's whole output."""
        while self.running and not self.error:
            await self._sleep()
        if self.error:
            raise self.error
        return [choice.read() for choice in self.choices]

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _sleep(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter
