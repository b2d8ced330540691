"""A rank's whole life: join the supervisor, build, and step until killed."""

import gc
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from framework.cache.pool import PagePool
from framework.cache.tiered import TieredPool
from framework.checkpoint import fetch_metadata
from framework.engine.events import Publishing
from framework.engine.grammar import GrammarCompiler
from framework.engine.lockstep import LockstepEngine
from framework.engine.loop import Channel, Engine
from framework.engine.sockets import Assignment, RankEnd
from framework.engine.startup import reporting_waits
from framework.errors import PartitaError
from framework.logs import configure_logging
from framework.planner.caching import events_address
from framework.planner.plan import Plan
from framework.processes import die_with_parent, waiting
from framework.protocol import Failed, Ready
from framework.scheduler.building import build_scheduler
from framework.scheduler.step import Executor

if TYPE_CHECKING:
    from framework.parallel.world import World

logger = logging.getLogger(__name__)

Build = Callable[[Plan, "World | None"], tuple[Executor, Ready]]

CAUSE_FIRST_SECONDS = 1.0  # a broken collective is often only the effect of another rank's end


def run_rank(build: Build) -> NoReturn:
    """The entry point of a module that `Supervisor` starts. Import torch inside `build`."""
    parent, folder = int(sys.argv[1]), sys.argv[2]
    try:
        die_with_parent(parent)
    except SystemExit:
        shutil.rmtree(folder, ignore_errors=True)  # the dead parent cannot
        raise
    configure_logging()
    channel = RankEnd(folder)
    assignment = channel.receive_assignment()
    try:
        _serve(build, channel, assignment)
    except PartitaError as error:
        failure = Failed(str(error), error.exit_status)
    except Exception as error:
        if assignment.plan.parallel.ranks > 1:
            time.sleep(CAUSE_FIRST_SECONDS)
        logger.exception("Rank %d failed", assignment.rank)
        failure = Failed(f"{type(error).__name__}: {error}", PartitaError.exit_status)
    channel.send(failure)
    channel.close()
    os._exit(failure.exit_status)  # a broken device or a busy thread could hang a normal exit


def _serve(build: Build, channel: RankEnd, assignment: Assignment) -> NoReturn:
    plan, world = assignment.plan, None
    heartbeat_seconds = min(plan.scheduler.watchdog_seconds / 4, 1.0)
    with reporting_waits(channel.send, heartbeat_seconds):
        if plan.parallel.ranks > 1:
            from framework.engine.rendezvous import join  # one rank does without torch.distributed

            with waiting():
                world = join(assignment, channel.send)
        executor, ready = build(plan, world)
    gc.freeze()  # later collections skip the many objects that start-up made
    if world and world.rank not in plan.parallel.leads:
        from framework.engine.driver import follow

        channel.send(ready)
        follow(world, executor)
    stages, scheduler = plan.parallel.pp, build_scheduler(plan, ready.pool_tokens)
    engine = _engine_type(plan, world)(
        scheduler,
        executor,
        _with_events(channel, scheduler.pool, plan, assignment.rank),
        GrammarCompiler(lambda: _vocabulary(plan)),
        # A CPU computes during the launch: one more step would only hold back the first's tokens.
        steps_in_flight=stages + (plan.device != "cpu"),
        heartbeat_seconds=heartbeat_seconds,
    )
    channel.send(ready)
    while True:
        engine.turn()


def _with_events(channel: Channel, pool: PagePool, plan: Plan, rank: int) -> Channel:
    if not (plan.cache.events and isinstance(pool, TieredPool) and pool.journal):
        return channel
    replica = plan.parallel.leads.index(rank)
    return Publishing(channel, pool.journal, events_address(plan.cache.events, replica), replica)


def _engine_type(plan: Plan, world: "World | None") -> Callable[..., Engine]:
    if world is None or plan.parallel.ranks == plan.parallel.dp:
        return Engine
    if plan.parallel.mode == "dp_attention":
        return partial(LockstepEngine, world.replica)
    from framework.engine.driver import DriverEngine

    return partial(DriverEngine, world)


def _vocabulary(plan: Plan) -> tuple[Path, int]:
    folder = fetch_metadata(plan.checkpoint.path, plan.checkpoint.revision)
    return folder / "tokenizer.json", plan.checkpoint.architecture().vocabulary
