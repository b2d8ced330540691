"""One cell's way from its overrides to its figures: planned, run in a process, or resumed."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from framework.checkpoint import fetch_metadata
from framework.config.compose import Composed
from framework.config.convert import SECRET_KEYS, convert
from framework.config.describe import as_values
from framework.config.hydra_keys import TIMEOUT_KEY
from framework.config.overrides import hide_keys
from framework.config.tree import leaves
from framework.errors import ConfigError, PartitaError
from framework.factory.preflight import check_start
from framework.files import check_distinct
from framework.measure.accuracy import Evaluator, Planner, Scoring, plan_reference
from framework.measure.endpoint import printable
from framework.measure.identity import digest, stamp
from framework.planner.plan import Checkpoint, Plan
from framework.planner.planning import Refusal
from framework.sweep.jobs import Job, Outcome
from framework.sweep.launchers import Launcher
from framework.sweep.ranking import objective
from framework.sweep.records import Trial, read_run
from framework.sweep.space import Cell, Space
from framework.tasks.bench import Benchmark

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 3600
SPEED_ONLY = {
    "task.accuracy": False,
    "task.reference": None,
    "input": None,
    "slo.max_kl": None,
    "slo.min_top1_agreement": None,
}


@dataclass
class Entry:
    """A trial, with what it takes to run it."""

    trial: Trial
    config: Composed | None = None  # None: it did not compose


class TrialRunner:
    def __init__(self, space: Space, folder: Path, launcher: Launcher) -> None:
        self._space, self._folder, self._launcher = space, folder / "trials", launcher
        self._seconds = space.timeout_seconds or DEFAULT_TIMEOUT_SECONDS

    def prepare(self, cell: Cell, number: int) -> Entry:
        """Skip the cell if the planner refuses it, and take up the runs that it already has."""
        swept, overrides = (
            [hide_keys(text) for text in texts] for texts in (cell.swept, cell.origin.overrides)
        )
        entry = Entry(trial := Trial(number=number, id="", swept=swept, overrides=overrides))
        try:
            entry.config = cell.origin.compose()
            with self._launcher.planning(entry.config):
                entry.config, plan = _check(entry.config, self._launcher.plan)
                machine = self._launcher.describe(entry.config, plan) if plan else None
            trial.id = _identity(entry.config, plan, machine)
        except PartitaError as error:
            trial.status = "skipped" if isinstance(error, ConfigError) else "failed"
            trial.reason = error.cause if isinstance(error, Refusal) else str(error)
            logger.info("Trial %d, %s, is %s: %s", number, *_shown(trial))
            return entry
        while run := read_run(self._file(trial, ".json")):
            trial.runs.append(run)
            trial.status = "measured"
        return entry

    def run(self, entries: list[Entry], title: Callable[[Trial], str]) -> None:
        """Add one run to each. Cells that resolve alike share it."""
        alike: dict[Path, list[Entry]] = {}
        for entry in entries:
            alike.setdefault(self._file(entry.trial, ".json"), []).append(entry)
        groups = list(alike.values())
        jobs = [self._job(first, title(first.trial)) for first, *_ in groups]
        with closing(self._launcher.run(jobs)) as outcomes:
            for index, outcome in outcomes:
                for entry in groups[index]:
                    self._record(entry.trial, outcome)

    def export(self, entry: Entry) -> None:
        """With output=, each trial's result is also copied to a numbered file."""
        if entry.config and entry.config.output and entry.trial.runs:
            try:
                shutil.copyfile(self._folder / f"{entry.trial.id}-1.json", entry.config.output)
            except OSError as error:
                logger.error("output=%s: %s", entry.config.output, error.strerror)

    def _job(self, entry: Entry, title: str) -> Job:
        """A repeat measures speed alone, since accuracy has no noise to speak of."""
        trial, config = entry.trial, entry.config
        assert config
        result = self._file(trial, ".json").absolute()
        changes: dict[str, Any] = {"output": str(result)}
        origin = config.origin.changed(changes | (SPEED_ONLY if trial.runs else {}))
        return Job(
            title=f"{title}: {printable(trial.label)}",
            origin=structs.replace(origin, overrides=origin.overrides + self._space.job_overrides),
            need=self._launcher.need(config, timed=True),
            seconds=self._seconds,
            result=result,
        )

    def _record(self, trial: Trial, outcome: Outcome) -> None:
        may_have_ended_well = outcome.status == 0 or outcome.lost
        if may_have_ended_well and (result := read_run(self._file(trial, ".json"))):
            trial.runs.append(result)
            trial.status = "measured"
            logger.info("Trial %d: objective %.6g", trial.number, objective(result))
            return
        log_file, trial.status = self._file(trial, ".log"), "failed"
        if outcome.lost:
            cause = f"the launcher lost it: {outcome.lost}"
        elif outcome.status is None:
            trial.status, cause = "timeout", f"not done within {TIMEOUT_KEY}={self._seconds / 60:g}"
        else:
            cause = _cause(log_file.read_text(errors="replace"), outcome.status)
        where = f" (trials/{log_file.name})" if log_file.exists() else ""
        trial.reason = f"{'its second run: ' * bool(trial.runs)}{cause}{where}"
        logger.error("Trial %d, %s, has status %s: %s", trial.number, *_shown(trial))

    def _file(self, trial: Trial, suffix: str) -> Path:
        """The file of the trial's next run."""
        return self._folder / f"{trial.id}-{len(trial.runs) + 1}{suffix}"


def _shown(trial: Trial) -> tuple[str, str, str]:
    return printable(trial.label), trial.status, printable(" ".join(str(trial.reason).split()))


def _check(config: Composed, planner: Planner) -> tuple[Composed, Plan | None]:
    """The config as the trial will run it, after every check that needs no server."""
    if config.task.name == "eval":
        check_distinct(config.output, config.input)
        check_start(config, plan := planner(config))
        Evaluator(config, plan, convert(config.task.options, Scoring, "task"), planner)
        return config, plan
    benchmark = Benchmark(config, planner)
    options, own = config.task.options, benchmark.plan
    if own:
        check_start(config, own)
    if own and not own.checkpoint.random_weights and options["accuracy"] is None:
        config = _with_accuracy(config, own, planner)
    return config, own


def _with_accuracy(config: Composed, plan: Plan, planner: Planner) -> Composed:
    """Measure as much accuracy as is possible. The user did not ask, so no cell is skipped."""
    changes: dict[str, Any] = {"task.accuracy": True}
    try:
        Evaluator(config, plan, Scoring(reference=None), planner)
    except ConfigError as error:
        logger.info("Accuracy is left out: %s", error)
        return config
    try:
        plan_reference(config, config.task.options["reference"], planner)
    except ConfigError:
        logger.info("The reference cannot run here, so accuracy is perplexity alone")
        changes["task.reference"] = None
    return config.origin.changed(changes).compose()


def _identity(config: Composed, plan: Plan | None, machine: tuple[str, int] | None) -> str:
    # Nulls are left out, so that a later release's new keys need not void earlier trials.
    ignored = ("output", "cache._target_", "parallel._target_", *SECRET_KEYS)
    values = {k: v for k, v in leaves(as_values(config)) if v is not None and k not in ignored}
    if config.parallel.all_reduce == "auto":  # a new key whose default is not null
        del values["parallel.all_reduce"]
    paths = (config.input, config.workload.path, config.parallel.expert_counts)
    contents = [_hash_file(path) for path in paths if path]
    if plan is None:
        return digest(values, contents)
    files = _stamp(plan.checkpoint)
    if plan.speculation and plan.speculation.checkpoint:
        files += _stamp(plan.speculation.checkpoint)
    for folder in config.lora.adapters.values():
        files += stamp(Path(folder), "*")
    return digest(values, contents, plan.checkpoint.config, files, machine)


def _stamp(checkpoint: Checkpoint) -> list[tuple[str, int, int]]:
    if checkpoint.random_weights:
        return []
    folder = fetch_metadata(checkpoint.path, checkpoint.revision)
    # A hub snapshot is named by its commit, and gains its weights in the first trial.
    return stamp(folder, "*") if Path(checkpoint.path).is_dir() else [(folder.name, 0, 0)]


def _hash_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None


def _cause(log: str, status: int) -> str:
    """The first error is the server's own; later ones only say that it ended."""
    if match := re.search(r"^error: (.+)", log, re.MULTILINE):
        return match[1]
    if status < 0:
        return f"killed by signal {-status}"
    last_line = log.strip().rpartition("\n")[2]
    return f"ended with status {status}: {last_line}"
