"""Which kind of sweep a command line asks for, and the plain kind."""

import logging
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from msgspec import structs

from framework.errors import ConfigError
from framework.measure.launch import command
from framework.sweep.space import FOLDER_KEY, Cell, Space

logger = logging.getLogger(__name__)

MEASURING_TASKS = ("bench", "eval")


def run_sweep(arguments: Sequence[str], config_dirs: Sequence[str]) -> int:
    """A job that fails loses only itself, and sets the exit status."""
    space = Space(arguments, config_dirs)
    task = _task(space)
    if task == "serve":
        raise ConfigError("-m would serve its first config for ever; add task=bench or task=plan")
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        if task in MEASURING_TASKS:
            from framework.sweep.study import run_study  # which imports far more

            return run_study(space, task)
        if space.sweeper or space.folder:
            key = FOLDER_KEY if space.folder else "hydra/sweeper"
            raise ConfigError(f"{key} is for task=bench and task=eval")
        return _run_jobs(space)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _task(space: Space) -> str | None:
    """None when the task itself is swept. A fault that every cell has is refused here."""
    if any(axis.key == "task" for axis in space.axes):
        return None
    if space.sweeper:  # its axes may have no end
        return space.origin_without_axes().compose().task.name
    faults = []
    for cell in space.grid():
        try:
            return cell.origin.compose().task.name
        except ConfigError as fault:
            faults.append(fault)
    raise faults[0]


def _run_jobs(space: Space) -> int:
    cells, statuses = space.grid(), []
    for number, cell in enumerate(cells, 1):
        logger.info("Job %d of %d: %s", number, len(cells), _label(space, cell))
        overrides = cell.origin.overrides + space.job_overrides
        with command(structs.replace(cell.origin, overrides=overrides), space.keys) as process:
            try:
                statuses.append(process.wait(space.timeout_seconds))
            except subprocess.TimeoutExpired:
                logger.error("Job %d has timed out", number)
                statuses.append(1)
    for cell, status in zip(cells, statuses, strict=True):
        outcome = {0: "done", ConfigError.exit_status: "refused"}.get(status, "failed")
        logger.info("%-7s %s", outcome, _label(space, cell))
    return max(statuses) if set(statuses) <= {0, ConfigError.exit_status} else 1


def _label(space: Space, cell: Cell) -> str:
    return shlex.join(map(space.hide_keys, cell.swept))
