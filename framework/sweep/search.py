"""Hydra's Optuna sweeper picks the cells, and our trials give it their objective."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Glob
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf.errors import OmegaConfBaseException

from framework.config.overrides import Assignment, as_override, read_assignments
from framework.errors import ConfigError
from framework.sweep.space import FOLDER_KEY, Space

Objective = Callable[[dict[str, str]], float]
SET_BY_US = ("direction", "n_jobs", "params", "search_space", "custom_search_space")


class Search:
    def __init__(self, space: Space, task: str, folder: Path) -> None:
        _check(space)
        self._axes = [_for_optuna(space, axis) for axis in space.axes]
        overrides = [
            *space.sweeper,
            f"hydra.sweeper.direction={'maximize' if task == 'bench' else 'minimize'}",
            "hydra.sweeper.n_jobs=1",  # trials that share a machine would slow each other
            as_override(FOLDER_KEY, str(folder)),
        ]
        loader = ConfigLoaderImpl(create_config_search_path(None))
        try:
            config = loader.load_configuration(None, overrides, RunMode.MULTIRUN)
            context: Any = HydraContext(loader, None)  # type: ignore[arg-type]
            self._sweeper: Any = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=lambda config: None, config=config
            )
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(f"hydra/sweeper=optuna: {str(error).splitlines()[0]}") from None

    def run(self, objective: Objective) -> None:
        # Hydra takes launchers from `hydra_plugins` alone, and its own would share one process.
        self._sweeper.sweeper.launcher = _Launcher(objective)
        self._sweeper.sweep(self._axes)


class _Launcher:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def launch(self, jobs: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        points = [{each.key: each.text for each in read_assignments(job)} for job in jobs]
        values = map(self._objective, points)
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=value) for value in values]


def _check(space: Space) -> None:
    if "hydra/sweeper=optuna" not in space.sweeper:
        raise ConfigError(f"{space.sweeper[0]}: the one sweeper is hydra/sweeper=optuna")
    if find_spec("optuna") is None:
        raise ConfigError("hydra/sweeper=optuna needs the package hydra-optuna-sweeper")
    for each in read_assignments(space.sweeper):
        if each.key.startswith(tuple(f"hydra.sweeper.{name}" for name in SET_BY_US)):
            raise ConfigError(f"{each.key} is set by the sweep; give the values to try as key=a,b")
    if not space.axes:
        raise ConfigError("hydra/sweeper=optuna needs values to try, such as quant=none,fp8")


def _for_optuna(space: Space, axis: Assignment) -> str:
    """It knows no groups, so it cannot expand glob()."""
    if isinstance(axis.parse().value(), Glob):
        return f"{axis.key}=choice({','.join(space.values(axis))})"
    return f"{axis.key}={axis.text}"
