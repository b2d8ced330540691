"""Where and when a sweep's jobs run: here on the free GPUs, or through joblib or submitit."""

import logging
import math
import os
import shutil
import socket
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread

from hydra.core.utils import env_override

from framework.config.compose import Composed
from framework.config.hydra_keys import TIMEOUT_KEY
from framework.config.overrides import hide_keys
from framework.errors import ConfigError
from framework.logs import configure_logging
from framework.measure.machine import count_gpus, describe_machine
from framework.planner.plan import Plan
from framework.planner.planning import check, make_plan
from framework.sweep.devices import Machine, Need, Reservation, reserve
from framework.sweep.jobs import Job, Outcome, execute
from framework.sweep.plugins import Plugin
from framework.sweep.space import Space

logger = logging.getLogger(__name__)

Outcomes = Generator[tuple[int, Outcome], None, None]  # by the job's index, as each ends

RETRY_SECONDS = 0.5
WIDTH_KEY = "hydra.sweeper.max_batch_size"


class Launcher:
    """hydra/launcher=basic. Jobs start in order, each as soon as its devices are free."""

    def __init__(self, space: Space, folder: Path) -> None:
        self._folder, self._machine = folder.absolute(), Machine()
        self.width: float = space.hydra.get(WIDTH_KEY) or math.inf  # the most jobs at once
        if self.width < 1:
            raise ConfigError(f"{WIDTH_KEY}={self.width}: use a whole number from 1")

    @property
    def free_gpus(self) -> int:
        return len(self._machine.free)

    def planning(self, config: Composed) -> AbstractContextManager[None]:
        """The planner then reads the GPUs that the job may get, and not a busy one."""
        among = self._machine.candidates(count_gpus(config))
        return env_override({"CUDA_VISIBLE_DEVICES": ",".join(among)}) if among else nullcontext()

    def plan(self, config: Composed) -> Plan:
        return make_plan(config)

    def describe(self, config: Composed, plan: Plan) -> tuple[str, int]:
        return describe_machine(config, plan)

    def need(self, config: Composed, *, timed: bool) -> Need:
        on_cpu = config.asks_for_cpu or not self._machine.visible
        if on_cpu or config.task.name == "plan" or config.task.options.get("url"):
            return Need(lock=self._lock() if timed else None)
        among = self._machine.candidates(count_gpus(config))
        return Need(
            gpus=min(count_gpus(config), len(among)),  # with too few, the job says so itself
            among=among,
            idle_only=among == self._machine.free,
            gpu_locks=Path(config.cache_dir, "gpu_locks"),
            lock=self._lock() if config.cache.events else None,  # its address binds only once
        )

    def run(self, jobs: Sequence[Job]) -> Outcomes:
        waiting, stop = deque(enumerate(jobs)), Event()
        running: dict[int, Thread] = {}
        ended: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()

        def work(index: int, reservation: Reservation) -> None:
            try:
                with reservation:
                    outcome = self._execute(jobs[index], reservation.devices, stop)
            except Exception as error:  # or the sweep would wait for this job for ever
                outcome = Outcome(lost=str(error))
            ended.put((index, outcome))

        announced = None
        try:
            while waiting or running:
                while waiting and len(running) < self.width:
                    index, job = waiting[0]
                    if (reservation := self._reserve(job.need)) is None:
                        if not running and announced != index:
                            logger.info("%s waits for GPUs that are in use", job.title)
                            announced = index
                        break
                    _announce(waiting.popleft()[1], reservation.devices)
                    running[index] = Thread(target=work, args=(index, reservation), daemon=True)
                    running[index].start()
                with suppress(Empty):
                    index, outcome = ended.get(timeout=RETRY_SECONDS)
                    del running[index]
                    yield index, outcome
        finally:
            stop.set()
            self._wait_for(list(running.values()))

    def _lock(self) -> Path:
        return self._folder / "trials" / f".{socket.gethostname()}.lock"

    def _reserve(self, need: Need) -> Reservation | None:
        return reserve(need)

    def _execute(self, job: Job, devices: tuple[str, ...], stop: Event) -> Outcome:
        return execute(job, devices or None, stop)

    def _wait_for(self, stopped: list[Thread]) -> None:
        for thread in stopped:
            thread.join()


class Joblib(Launcher):
    """joblib decides when a job starts, so its worker waits for the devices."""

    def __init__(self, space: Space, folder: Path) -> None:
        super().__init__(space, folder)
        self._plugin = _plugin(space, folder)

    def run(self, jobs: Sequence[Job]) -> Outcomes:
        if not jobs:
            return
        if (workers := self._plugin.settings["n_jobs"]) < 0:  # as joblib counts
            workers = max((os.cpu_count() or 1) + 1 + workers, 1)
        calls = [partial(_in_joblib_worker, job, frozenset(os.environ)) for job in jobs]
        settings = {"n_jobs": min(workers, len(jobs), self.width)}
        yield from enumerate(self._plugin.launch(calls, settings, local=True))


class SubmititLocal(Launcher):
    """Each job is submitted by itself. In one batch all would start at once on the first GPUs,
    and the first to be lost would hide the outcomes of the rest."""

    def __init__(self, space: Space, folder: Path) -> None:
        super().__init__(space, folder)
        self._plugin = _plugin(space, folder)
        for key in ("nodes", "tasks_per_node"):
            if self._plugin.settings[key] != 1:
                raise ConfigError(f"hydra.launcher.{key}: use 1, since a job starts its own ranks")

    def _execute(self, job: Job, devices: tuple[str, ...], stop: Event) -> Outcome:
        call = partial(_in_worker, job, devices or self._machine.visible)  # submitit hides them
        # A minute more than the job's own limit, which then ends it first.
        settings = {"timeout_min": math.ceil(job.seconds / 60) + 1} if job.seconds else {}
        return self._plugin.launch([call], settings, local=True)[0]

    def _wait_for(self, stopped: list[Thread]) -> None:
        """The plugin cannot be interrupted. Local workers end when this process does."""


class SubmititSlurm(SubmititLocal):
    """Slurm gives out the devices. This machine may have none, so `hardware` describes them."""

    LEAD_SECONDS = 15  # by which a job's own limit comes before submitit's signal

    def __init__(self, space: Space, folder: Path) -> None:
        super().__init__(space, folder)
        if not shutil.which("sbatch"):
            raise ConfigError("hydra/launcher=submitit_slurm: there is no sbatch on this machine")
        settings = self._plugin.settings
        self.width = min(self.width, max(settings["array_parallelism"], 1))
        self._minutes = math.ceil((space.timeout_seconds or 60 * settings["timeout_min"]) / 60)
        self._seconds = 60 * self._minutes - settings["signal_delay_s"] - self.LEAD_SECONDS
        if self._seconds <= 0:
            raise ConfigError(
                f"{TIMEOUT_KEY}={self._minutes} leaves no time before submitit's signal; raise "
                "it, or lower hydra.launcher.signal_delay_s"
            )

    @property
    def free_gpus(self) -> int:
        return 0

    def planning(self, config: Composed) -> AbstractContextManager[None]:
        return nullcontext()

    def plan(self, config: Composed) -> Plan:
        _check_described(config)
        return check(config, trust_preset=config.model.weights == "random").plan

    def describe(self, config: Composed, plan: Plan) -> tuple[str, int]:
        gpu = config.hardware.gpu
        return (gpu.name, count_gpus(config)) if gpu else ("CPU", 1)

    def need(self, config: Composed, *, timed: bool) -> Need:
        if config.task.options.get("url"):  # all trials time the same server
            return Need(lock=self._lock())
        on_cpu = config.asks_for_cpu or config.task.name == "plan"
        return Need(gpus=0 if on_cpu else count_gpus(config))

    def _reserve(self, need: Need) -> Reservation | None:
        return reserve(replace(need, gpus=0))

    def _execute(self, job: Job, devices: tuple[str, ...], stop: Event) -> Outcome:
        settings = {"timeout_min": self._minutes}
        asked = (self._plugin.settings[key] for key in ("gpus_per_node", "gpus_per_task", "gres"))
        if job.need.gpus and not any(asked):
            settings["gpus_per_node"] = job.need.gpus
        call = partial(_in_worker, replace(job, seconds=self._seconds), None)
        return self._plugin.launch([call], settings, local=False)[0]


LAUNCHERS = {
    "basic": Launcher,
    "joblib": Joblib,
    "submitit_local": SubmititLocal,
    "submitit_slurm": SubmititSlurm,
}


def make_launcher(space: Space, folder: Path) -> Launcher:
    return LAUNCHERS[space.hydra.choice("hydra/launcher")](space, folder)


def _plugin(space: Space, folder: Path) -> Plugin:
    for text in (*space.fixed, *map(str, space.axes)):
        if hide_keys(text) != text:
            raise ConfigError(
                f"{hide_keys(text)}: the launcher would save this; give keys in PARTITA_API_KEY "
                "and PARTITA_ADMIN_KEY"
            )
    return Plugin(space.hydra, folder)


def _check_described(config: Composed) -> None:
    if not config.hardware.gpu and not config.asks_for_cpu:
        raise ConfigError(
            "hydra/launcher=submitit_slurm plans for other machines than this one; name their "
            "GPU, as in hardware=h100, or use device=cpu"
        )


def _announce(job: Job, devices: tuple[str, ...]) -> None:
    logger.info("%s%s", job.title, f", on {', '.join(devices)}" if devices else "")


def _in_worker(job: Job, devices: tuple[str, ...] | None) -> Outcome:
    return execute(job, devices, Event())


def _in_joblib_worker(job: Job, inherited: frozenset[str]) -> Outcome:
    configure_logging()
    for name in os.environ.keys() - inherited:
        if name.endswith("_THREADS"):  # joblib's limits, which would change what is measured
            del os.environ[name]
    while (reservation := reserve(job.need)) is None:
        time.sleep(RETRY_SECONDS)
    with reservation:
        _announce(job, reservation.devices)
        return _in_worker(job, reservation.devices or None)
