"""The server's handle on the ranks: it starts them, talks to them and notices their end."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import structs

from framework.control import Operation
from framework.engine.nodes import OtherNodes
from framework.engine.routing import Router
from framework.engine.workers import RANK_MODULE, Workers
from framework.errors import PartitaError
from framework.planner.plan import Plan
from framework.protocol import (
    Abort,
    Command,
    Control,
    Event,
    Failed,
    Progress,
    Ready,
    Reply,
    Stats,
    Submit,
)

logger = logging.getLogger(__name__)


@dataclass
class _OpenControl:
    operation: Operation
    answered: asyncio.Future[Reply]
    replies: list[Reply] = field(default_factory=list)


class Supervisor:
    """Implements `protocol.EngineLink`. The end of any rank ends them all."""

    def __init__(self, plan: Plan, rank_module: str = RANK_MODULE) -> None:
        self._plan, self._leads = plan, plan.parallel.leads
        self._workers = Workers(plan, self._on_event, rank_module)
        self._nodes = OtherNodes(plan, self._on_event)
        self._router: Router | None = None  # when there is more than one lead
        self._ready: list[Ready] = []
        self._started: asyncio.Future[PartitaError | None] | None = None
        self._serving = False
        self._stopped: str | None = None  # the reason, once the ranks have failed or been closed
        self._last_heard = dict.fromkeys(self._leads, 0.0)
        self._stats = dict.fromkeys(self._leads, structs.astuple(Stats()))
        self._watchdog: asyncio.TimerHandle | None = None
        self._control_ids = itertools.count()
        self._controls: dict[int, _OpenControl] = {}

    @property
    def healthy(self) -> bool:
        return self._serving and self._stopped is None

    async def start(
        self, on_progress: Callable[[Progress], None], on_failure: Callable[[str], None]
    ) -> Ready:
        self._on_progress, self._on_failure = on_progress, on_failure
        self._started = asyncio.get_running_loop().create_future()
        plan = self._plan
        try:
            invitation = await self._nodes.listen() if plan.launch.count > 1 else None
            if self._stopped is None:
                self._workers.start(invitation)
                if error := await self._started:
                    raise error
            if self._stopped is not None:
                raise PartitaError(self._stopped)
        except BaseException:
            await self.close()
            raise
        ready = max(self._ready, key=lambda each: each.weight_bytes)
        if len(self._leads) > 1:
            cached = ready.pool_tokens * plan.cache.reuse_prefixes
            routing = plan.parallel.routing
            self._router = Router(routing, len(self._leads), plan.cache.page_size, cached)
        self._serving = True
        self._last_heard = dict.fromkeys(self._leads, time.monotonic())
        self._watch()
        return structs.replace(ready, replicas=len(self._leads))

    def send(self, command: Submit | Abort) -> None:
        if not self.healthy:
            return
        if self._router is None:
            self._workers.send(0, command)
        elif isinstance(command, Submit):
            self._send(self._leads[self._router.assign(command)], command)
        else:  # a lead ignores the ids that it does not know
            for replica in set(map(self._router.find, command.ids)):
                if replica is not None:
                    self._send(self._leads[replica], command)

    async def close(self) -> None:
        self._stop(Failed("the engine was closed", 0))
        await self._workers.ended()

    async def ask(self, operation: Operation) -> Reply:
        """Every lead gets the same operations in the same order, and all must answer."""
        number = next(self._control_ids)
        if not self.healthy:
            return Reply(number, self._stopped or "the engine is still starting")
        if operation.needs_expert_parallelism and not self._plan.parallel.expert_parallel:
            return Reply(number, "experts are counted under parallel=expert or dp_attention")
        answered: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._controls[number] = _OpenControl(operation, answered)
        for lead in self._leads:
            self._send(lead, Control(number, operation))
        return await answered

    def _send(self, rank: int, command: Command) -> None:
        (self._workers if rank in self._workers.ranks else self._nodes).send(rank, command)

    def _on_event(self, rank: int, event: Event) -> None:
        if self._stopped is not None:
            return
        if isinstance(event, Progress):
            self._last_heard[rank] = time.monotonic()
            try:
                self._on_progress(event if len(self._leads) == 1 else self._merged(rank, event))
            except Exception as error:  # outputs were lost, so some requests would never end
                logger.exception("A step's outputs could not be delivered")
                self._fail(Failed(f"a step's outputs could not be delivered: {error!r}", 1))
        elif isinstance(event, Reply):
            self._on_reply(event)
        elif isinstance(event, Ready):
            self._ready.append(event)
            if len(self._ready) == self._plan.parallel.ranks:
                _settle(self._started, None)
        elif isinstance(event, Failed):
            self._fail(event)

    def _merged(self, rank: int, progress: Progress) -> Progress:
        """With the figures of all replicas added up."""
        for output in progress.outputs:
            if output.finish and self._router:
                self._router.finish(output.id)
        self._stats[rank] = structs.astuple(progress.stats)
        totals = [sum(values) for values in zip(*self._stats.values(), strict=True)]
        return Progress(progress.outputs, msgspec.convert(totals, Stats), progress.started)

    def _on_reply(self, reply: Reply) -> None:
        control = self._controls[reply.id]
        control.replies.append(reply)
        if len(control.replies) < len(self._leads):
            return
        del self._controls[reply.id]
        reply = Reply.of_all(control.replies)
        if control.operation.forgets_prefixes and self._router and not reply.error:
            self._router.forget_prefixes()
        _settle(control.answered, reply)

    def _watch(self) -> None:
        # This loop, not a rank, may be the one that was held up. So a verdict waits until the
        # loop has read its sockets once more.
        self._workers.drain()
        limit = self._plan.scheduler.watchdog_seconds
        if self._stopped is None:
            loop = asyncio.get_running_loop()
            check = self._judge if self._silence() else self._watch
            self._watchdog = loop.call_later(min(limit / 4, 1), check)

    def _judge(self) -> None:
        self._workers.drain()
        if silence := self._silence():
            limit = f"scheduler.watchdog_seconds={self._plan.scheduler.watchdog_seconds:g}"
            self._fail(Failed(f"the engine made no progress for {silence:.0f} s ({limit})", 1))
        self._watch()

    def _silence(self) -> float | None:
        """Seconds since the quietest lead was heard, or None if that is within the limit."""
        factors = (each.operation.watchdog_factor for each in self._controls.values())
        limit = self._plan.scheduler.watchdog_seconds * max(factors, default=1)
        silence = time.monotonic() - min(self._last_heard.values())
        return silence if silence >= limit else None

    def _fail(self, failed: Failed) -> None:
        was_healthy = self.healthy
        self._stop(failed)
        if was_healthy:
            self._on_failure(failed.message)

    def _stop(self, cause: Failed) -> None:
        if self._stopped is not None:
            return
        self._stopped = cause.message
        self._nodes.close(cause)
        self._workers.kill()
        if self._watchdog is not None:
            self._watchdog.cancel()
        _settle(self._started, cause.error())
        for number, control in self._controls.items():
            _settle(control.answered, Reply(number, cause.message))
        self._controls.clear()


def _settle(future: asyncio.Future[Any] | None, value: object) -> None:
    if future is not None and not future.done():  # its caller may have been cancelled
        future.set_result(value)
