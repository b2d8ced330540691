"""The server's handle on the ranks: it starts them, talks to them and notices their end."""

import asyncio
import itertools
import logging
import time
import typing
from collections.abc import Callable

import msgspec

from framework.engine.process import RankProcess
from framework.engine.sockets import SupervisorEnd
from framework.errors import ConfigError, PartitaError
from framework.planner.plan import Plan
from framework.protocol import Abort, Control, Event, Progress, Ready, Reply, Submit

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 0.1  # a rank's exit can be seen before the message that explains it
EXIT_SECONDS = 30.0  # a killed rank may take a while to give back its device memory
TRACE_PATIENCE = 10  # times the watchdog's limit, while a rank writes a profile


class Supervisor:
    """Implements `protocol.EngineLink`."""

    def __init__(self, plan: Plan, rank_module: str = "framework.factory.rank") -> None:
        self._plan = plan
        self._rank_module = rank_module
        self._ranks: list[RankProcess] = []
        self._link: SupervisorEnd | None = None  # to the lead rank
        self._started: asyncio.Future[Ready | PartitaError] | None = None
        self._serving = False
        self._stopped: str | None = None  # the reason, once the ranks have failed or been closed
        self._last_heard = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self._control_ids = itertools.count()
        self._controls: dict[int, tuple[str, asyncio.Future[str | None]]] = {}

    @property
    def healthy(self) -> bool:
        return self._serving and self._stopped is None

    async def start(
        self, on_progress: Callable[[Progress], None], on_failure: Callable[[str], None]
    ) -> Ready:
        if self._stopped is not None:
            raise PartitaError(self._stopped)
        self._on_progress, self._on_failure = on_progress, on_failure
        self._started = asyncio.get_running_loop().create_future()
        try:
            self._link = SupervisorEnd(self._plan, self._on_event)
            self._spawn(self._link.folder)
            outcome = await self._started
            if isinstance(outcome, PartitaError):
                raise outcome
            if self._stopped is not None:
                raise PartitaError(self._stopped)
        except BaseException:
            await self.close()
            raise
        self._serving = True
        self._watch()
        return outcome

    def send(self, command: Submit | Abort) -> None:
        if self._link is not None:
            self._link.send(command)

    async def control(self, operation: str, argument: str = "") -> str | None:
        if self._link is None or not self.healthy:
            return self._stopped or "the engine is still starting"
        fields = {"id": next(self._control_ids), "operation": operation, "argument": argument}
        try:
            command = msgspec.convert(fields, Control)
        except msgspec.ValidationError:
            known = typing.get_args(Control.__annotations__["operation"])
            return f"{operation!r} is not one of {', '.join(known)}"
        reply: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._link.send(command)
        self._controls[command.id] = (operation, reply)
        return await reply

    async def close(self) -> None:
        self._stop(PartitaError("the engine was closed"))
        if self._ranks:
            await asyncio.wait([rank.ended for rank in self._ranks], timeout=EXIT_SECONDS)

    def _spawn(self, folder: str) -> None:
        """Start a rank. The end of any rank ends them all."""
        name = f"rank {len(self._ranks)}"
        rank = RankProcess(self._rank_module, folder)
        self._ranks.append(rank)

        def on_end(ended: asyncio.Future[str]) -> None:
            error = PartitaError(f"{name} {ended.result()}")
            ended.get_loop().call_later(LAST_WORDS_SECONDS, self._on_death, error)

        rank.ended.add_done_callback(on_end)

    def _on_event(self, event: Event) -> None:
        self._last_heard = time.monotonic()
        if isinstance(event, Progress):
            try:
                self._on_progress(event)
            except Exception as error:  # outputs were lost, so some requests would never end
                logger.exception("A step's outputs could not be delivered")
                self._fail(PartitaError(f"a step's outputs could not be delivered: {error!r}"))
        elif isinstance(event, Reply):
            _settle(self._controls.pop(event.id)[1], event.error)
        elif isinstance(event, Ready):
            _settle(self._started, event)
        else:
            refused = event.exit_status == ConfigError.exit_status
            self._fail((ConfigError if refused else PartitaError)(event.message))

    def _on_death(self, error: PartitaError) -> None:
        if self._link is not None:
            self._link.drain()
        self._fail(error)

    def _watch(self) -> None:
        if self._link is not None:
            self._link.drain()  # this loop, not the rank, may be the one that was held up
        limit = self._plan.scheduler.watchdog_seconds
        writing_trace = any(operation == "stop_profile" for operation, _ in self._controls.values())
        silence = time.monotonic() - self._last_heard
        if silence >= limit * (TRACE_PATIENCE if writing_trace else 1):
            message = f"the engine made no progress for {silence:.0f} s"
            self._fail(PartitaError(f"{message} (scheduler.watchdog_seconds={limit:g})"))
        elif self._stopped is None:
            self._watchdog = asyncio.get_running_loop().call_later(min(limit / 4, 1), self._watch)

    def _fail(self, error: PartitaError) -> None:
        was_healthy = self.healthy
        self._stop(error)
        if was_healthy:
            self._on_failure(str(error))

    def _stop(self, error: PartitaError) -> None:
        if self._stopped is not None:
            return
        self._stopped = str(error)
        for rank in self._ranks:
            rank.kill()
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._link is not None:
            self._link.close()
        _settle(self._started, error)
        for _, reply in self._controls.values():
            _settle(reply, self._stopped)
        self._controls.clear()


def _settle(future: asyncio.Future[typing.Any] | None, value: object) -> None:
    if future is not None and not future.done():  # its caller may have been cancelled
        future.set_result(value)
