"""`-m`: one job for each combination of values, each in a process of its own."""

import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Transformer, ValueType

from framework.config.convert import SECRET_KEYS
from framework.config.library import Library
from framework.config.overrides import TEXT_KEYS, Assignment, read_assignments
from framework.errors import ConfigError

logger = logging.getLogger(__name__)

_ITEM = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^,])+""")  # commas end one
JOB_PROGRAM = """\
from framework.cli import main
from framework.engine.process import die_with_parent
die_with_parent({parent})
main()
"""


@dataclass(frozen=True)
class Job:
    overrides: tuple[str, ...]
    label: str  # the overrides that tell it from the other jobs


def run_sweep(arguments: Sequence[str], config_dirs: Sequence[str]) -> int:
    """Run the jobs in turn. A job that fails loses only itself, and sets the exit status."""
    assignments = read_assignments(arguments)
    # Keys travel in the environment, which other users' process lists do not show.
    keys = {SECRET_KEYS[each.key]: each.text for each in assignments if each.key in SECRET_KEYS}
    jobs = expand([each for each in assignments if each.key not in SECRET_KEYS], config_dirs)
    statuses = []
    for number, job in enumerate(jobs, 1):
        logger.info("Job %d of %d: %s", number, len(jobs), job.label)
        statuses.append(run_job(job, config_dirs, keys))
    for job, status in zip(jobs, statuses, strict=True):
        outcome = {0: "done", ConfigError.exit_status: "refused"}.get(status, "failed")
        logger.info("%-7s %s", outcome, job.label)
    return max(statuses) if set(statuses) <= {0, ConfigError.exit_status} else 1


def expand(assignments: Sequence[Assignment], config_dirs: Sequence[str]) -> list[Job]:
    library = Library(config_dirs)
    axes = [[(each, text) for text in _values(each, library)] for each in assignments]
    jobs = []
    for number, cell in enumerate(product(*axes), 1):
        overrides, swept = [], []
        for each, text in cell:
            if text != each.text:
                swept.append(f"{each.key}={text}")
            elif each.key == "output" and (output := each.value()):
                text = _numbered(str(output), number)
            overrides.append(f"{'+' * each.adds}{each.key}={text}")
        jobs.append(Job(tuple(overrides), shlex.join(swept)))
    return jobs


def run_job(job: Job, config_dirs: Sequence[str], keys: dict[str, str]) -> int:
    flags = [f"--config-dir={folder}" for folder in config_dirs]
    # With -P and our own search path, the job imports what this process would.
    program = JOB_PROGRAM.format(parent=os.getpid())
    command = [sys.executable, "-P", "-c", program, *flags, *job.overrides]
    environment = (
        os.environ | keys | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    )
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with subprocess.Popen(command, env=environment) as process:
            try:
                return process.wait()
            finally:
                process.terminate()  # it does nothing to a job that has ended
                process.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)


def _values(assignment: Assignment, library: Library) -> list[str]:
    if assignment.literal or not (parsed := assignment.parse()).is_sweep_override():
        return [assignment.text]
    if isinstance(pattern := parsed.value(), Glob):
        values = pattern.filter(library.options(assignment.key))
    elif assignment.key in TEXT_KEYS and parsed.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
        values = [item.strip() for item in _ITEM.findall(assignment.text)]  # 1.10 stays 1.10
    elif parsed.is_discrete_sweep():
        values = [str(value) for value in parsed.sweep_iterator(Transformer.str)]
    else:
        values = []
    if not values:
        raise ConfigError(
            f"{assignment.key}={assignment.text} lists no values; use a,b or range(1,4)"
        )
    return values


def _numbered(output: str, number: int) -> str:
    """out.json becomes out-1.json, so that no job overwrites another's result."""
    path = Path(output)
    name = str(path.parent / f"{path.stem}-{number}{path.suffix}")
    return '"' + name.replace('"', r"\"") + '"'
