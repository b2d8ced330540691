"""A replica of several ranks: the lead schedules, and the followers run what it orders."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from framework.engine.loop import Engine
from framework.parallel.hosts import Broadcast
from framework.parallel.world import World
from framework.protocol import Control, Reply
from framework.scheduler.scheduler import Scheduler
from framework.scheduler.step import Executor, PendingResult, Step, StepResult


class Forward(Struct, tag=True):
    step: Step


class Sample(Struct, tag=True):
    masks: dict[int, bytes]


class Heartbeat(Struct, tag=True):
    """Every rank must answer, so an idle lead falls silent when a follower is stuck."""


Order = Forward | Sample | Control | Heartbeat
_encode = msgspec.msgpack.Encoder().encode


class _Ordering:
    """Wraps the lead's executor, and orders the followers to make the same launches."""

    def __init__(self, executor: Executor, world: World) -> None:
        self._executor, self._world = executor, world
        self._last_stage = world.orders[max(world.orders)]
        self._results = world.results and _Results(world.results)
        self.hash_embeddings, self.control = executor.hash_embeddings, executor.control
        self.drafts = executor.drafts

    def order(self, order: Order) -> None:
        message = _encode(order)
        for broadcast in self._world.orders.values():
            broadcast.send(message)

    def forward(self, step: Step) -> None:
        self.order(Forward(step))
        self._executor.forward(step)

    def sample(self, masks: dict[int, bytes]) -> PendingResult:
        self._last_stage.send(_encode(Sample(masks)))
        return self._results or self._executor.sample(masks)


class _Results:
    """Steps retire in order, so the next result from the last stage is the one awaited."""

    def __init__(self, broadcast: Broadcast) -> None:
        self._broadcast, self._decode = broadcast, msgspec.msgpack.Decoder(StepResult).decode

    def wait(self) -> StepResult:
        return self._decode(self._broadcast.receive())


class DriverEngine(Engine):
    def __init__(
        self, world: World, scheduler: Scheduler, executor: Executor, *rest: Any, **options: Any
    ) -> None:
        self._world, self._driver = world, _Ordering(executor, world)
        super().__init__(scheduler, self._driver, *rest, **options)

    def _report_idle(self) -> None:
        self._driver.order(Heartbeat())
        self._world.replica.share_numbers(0)
        self._report()

    def _operate(self, command: Control) -> Reply:
        self._driver.order(command)
        return _operate_together(self._world, self._executor, command)


def follow(world: World, executor: Executor) -> NoReturn:
    orders, decode = world.orders[world.stage], msgspec.msgpack.Decoder(Order).decode
    # A thread waits for the device, so that this one can launch the next step meanwhile.
    reporter = ThreadPoolExecutor(1, "results")
    reports: list[Future[None]] = []
    while True:
        match decode(orders.receive()):
            case Forward(step):
                executor.forward(step)
            case Sample(masks):
                pending = executor.sample(masks)
                if world.results:
                    reports.append(reporter.submit(_send_result, world.results, pending))
            case Heartbeat():
                world.replica.share_numbers(0)
            case command:
                _operate_together(world, executor, command)
        while reports and reports[0].done():
            reports.pop(0).result()  # raises what the thread met


def _send_result(broadcast: Broadcast, pending: PendingResult) -> None:
    broadcast.send(_encode(pending.wait()))


def _operate_together(world: World, executor: Executor, command: Control) -> Reply:
    """A barrier: it returns once every rank of the replica has run the operation."""
    replies = world.replica.share_bytes(_encode(executor.control(command)))
    return Reply.of_all([msgspec.msgpack.decode(reply, type=Reply) for reply in replies])
