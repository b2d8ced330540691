"""A rank's whole life: join the supervisor, build, and step until killed."""

import gc
import logging
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from framework.checkpoint import fetch_metadata
from framework.engine.grammar import GrammarCompiler
from framework.engine.loop import Engine
from framework.engine.process import die_with_parent, is_orphan
from framework.engine.sockets import RankEnd
from framework.errors import PartitaError
from framework.logs import configure_logging
from framework.planner.plan import Plan
from framework.protocol import Failed, Ready
from framework.scheduler.scheduler import Scheduler
from framework.scheduler.step import Executor

logger = logging.getLogger(__name__)

Build = Callable[[Plan], tuple[Executor, Ready]]


def run_rank(build: Build) -> NoReturn:
    """The entry point of a module that `Supervisor` starts. Import torch inside `build`."""
    parent, folder = int(sys.argv[1]), sys.argv[2]
    die_with_parent(parent)
    if is_orphan(parent):  # it died before that took hold
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
    configure_logging()
    channel = RankEnd(folder)
    try:
        _serve(build, channel)
    except PartitaError as error:
        failure = Failed(str(error), error.exit_status)
    except Exception as error:
        logger.exception("The rank failed")
        failure = Failed(f"{type(error).__name__}: {error}", PartitaError.exit_status)
    channel.send(failure)
    channel.close()
    os._exit(failure.exit_status)  # a broken device or a busy thread could hang a normal exit


def _serve(build: Build, channel: RankEnd) -> NoReturn:
    plan = channel.receive_plan()
    executor, ready = build(plan)
    engine = Engine(
        Scheduler(plan.scheduler, plan.cache, ready.pool_tokens),
        executor,
        channel,
        GrammarCompiler(lambda: _vocabulary(plan)),
        # A CPU computes during the launch: a second step would only hold back the first's tokens.
        steps_in_flight=1 if plan.device == "cpu" else 2,
        heartbeat_seconds=min(plan.scheduler.watchdog_seconds / 4, 1.0),
    )
    gc.freeze()  # later collections skip the many objects that start-up made
    channel.send(ready)
    while True:
        engine.turn()


def _vocabulary(plan: Plan) -> tuple[Path, int]:
    folder = fetch_metadata(plan.checkpoint.path, plan.checkpoint.revision)
    return folder / "tokenizer.json", plan.checkpoint.architecture().vocabulary
