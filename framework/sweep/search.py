"""Hydra's Optuna sweeper picks the cells, and our trials give it their objective."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Glob
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext

from framework.config.overrides import Assignment, escape_interpolation, read_assignments
from framework.config.tree import is_under
from framework.config.yaml_files import short_errors
from framework.errors import ConfigError
from framework.sweep.space import Space

Objectives = Callable[[list[dict[str, str]]], list[float]]
SET_BY_US = [f"hydra.sweeper.{key}" for key in ("direction", "search_space", "custom_search_space")]


class Search:
    def __init__(self, space: Space, task: str, folder: Path, free_gpus: int) -> None:
        _check(space)
        self._axes = [_for_optuna(space, axis) for axis in space.axes]
        config = copy.deepcopy(space.hydra.with_job_config)
        with short_errors("hydra/sweeper=optuna"):
            config.hydra.sweep.dir = escape_interpolation(str(folder))
            config.hydra.sweeper.merge_with(
                {
                    "direction": "maximize" if task == "bench" else "minimize",
                    "n_jobs": space.hydra.get("hydra.sweeper.n_jobs") or max(free_gpus, 1),
                }
            )
            config.hydra.sweeper.params = None  # they are among the axes
            context: Any = HydraContext(space.hydra.loader, None)  # type: ignore[arg-type]
            self._sweeper: Any = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=lambda config: None, config=config
            )

    def run(self, objectives: Objectives) -> None:
        # A cell is planned, and perhaps skipped or resumed, before any launcher sees it.
        self._sweeper.sweeper.launcher = _Launcher(objectives)
        self._sweeper.sweep(self._axes)


class _Launcher:
    def __init__(self, objectives: Objectives) -> None:
        self._objectives = objectives

    def launch(self, jobs: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        points = [{each.key: each.text for each in read_assignments(job)} for job in jobs]
        values = self._objectives(points)
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=value) for value in values]


def _check(space: Space) -> None:
    for key in space.hydra.given:
        if is_under(key, SET_BY_US):
            raise ConfigError(f"{key} is set by the sweep; give the values to try as key=a,b")
    if (space.hydra.get("hydra.sweeper.n_jobs") or 1) < 1:
        raise ConfigError("hydra.sweeper.n_jobs: use a whole number from 1")
    if not space.axes:
        raise ConfigError("hydra/sweeper=optuna needs values to try, such as quant=none,fp8")


def _for_optuna(space: Space, axis: Assignment) -> str:
    """Optuna knows no groups, so it cannot expand glob()."""
    if isinstance(axis.parse().value(), Glob):
        return f"{axis.key}=choice({','.join(space.values(axis))})"
    return f"{axis.key}={axis.text}"
