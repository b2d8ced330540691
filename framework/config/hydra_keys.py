"""Hydra's own keys, `hydra.*`. Hydra composes and checks them; those without effect are refused."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime, setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.config.convert import nearest
from framework.config.describe import as_job_config
from framework.config.layers import lay_out
from framework.config.library import Library
from framework.config.overrides import TEXT_KEYS, Assignment, hide_keys
from framework.config.tree import is_under, leaves
from framework.config.yaml_files import short_errors
from framework.errors import ConfigError

FOLDER_KEY = "hydra.sweep.dir"
TIMEOUT_KEY = "hydra.launcher.timeout_min"
RUN_KEYS = (
    "hydra.verbose",
    "hydra.job.chdir",
    "hydra.job.name",
    "hydra.run.dir",
    "hydra.output_subdir",
)
SWEEP_KEYS = (FOLDER_KEY, "hydra.launcher", "hydra.sweeper")
# For each group's option: the class of its plugin, and the package that holds that.
PLUGINS = {
    "hydra/launcher": {
        "basic": ("BasicLauncher", "hydra-core"),
        "joblib": ("JoblibLauncher", "hydra-joblib-launcher"),
        "submitit_local": ("LocalLauncher", "hydra-submitit-launcher"),
        "submitit_slurm": ("SlurmLauncher", "hydra-submitit-launcher"),
    },
    "hydra/sweeper": {
        "basic": ("BasicSweeper", "hydra-core"),
        "optuna": ("OptunaSweeper", "hydra-optuna-sweeper"),
    },
}


def is_hydra_key(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def filled_by(key: str) -> str:
    """The group hydra/launcher fills the key hydra.launcher."""
    return key.replace("/", ".")


class HydraKeys:
    def __init__(self, library: Library, assignments: Sequence[Assignment]) -> None:
        setup_globals()  # for ${now:...}
        JobRuntime().set("name", "partita")
        self._library = library
        self.assignments = [each for each in assignments if is_hydra_key(each.key)]
        self._job = [each for each in assignments if not is_hydra_key(each.key)]
        self._overlays = [each for each in library.overlays(self._job) if not each.swept]
        self.loader = ConfigLoaderImpl(library.search_path)
        self.loader.repository = library.repository
        self.given = [*(filled_by(each.key) for each in self.assignments), *self._set_by_files()]
        for key in self.given:
            if not is_under(key, known := (*RUN_KEYS, *SWEEP_KEYS, "hydra.mode")):
                match = nearest(key, known)
                hint = f"did you mean {match}?" if match else f"these have: {', '.join(known)}"
                raise ConfigError(f"{key} has no effect; {hint}")
        for each in self.assignments:
            if each.key not in TEXT_KEYS and each.swept:
                raise ConfigError(f"{each.key} takes one value; for a list, write [a,b]")
            if each.key in PLUGINS and each.text not in self.loader.get_group_options(each.key):
                raise _no_such_plugin(each.key, each.text)

    def get(self, key: str) -> Any:
        """None unless the user has set it, so that most commands never load Hydra's config."""
        if not any(is_under(each, [key]) or is_under(key, [each]) for each in self.given):
            return None
        return self.value(key)

    def value(self, key: str) -> Any:
        with short_errors(key):
            value = OmegaConf.select(self.with_job_config, key)
            return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value

    def choice(self, group: str) -> str:
        """The group's plugin, told by its class: a user's own option may extend one of Hydra's."""
        if (target := self.get(f"{filled_by(group)}._target_")) is None:
            return "basic"
        for option, (name, _) in PLUGINS[group].items():
            if target.endswith(f".{name}"):
                return option
        raise _no_such_plugin(group, self.config.hydra.runtime.choices[group])

    def sweep_parameters(self) -> list[str]:
        """hydra.sweeper.params, as arguments."""
        parameters = self.get("hydra.sweeper.params") or {}
        return [f"{key}={value}" for key, value in parameters.items()]

    @property
    def timeout_seconds(self) -> float | None:
        """Only submitit has this key, and in whole minutes. We give it to every launcher."""
        typed = [each.value() for each in self.assignments if each.key == TIMEOUT_KEY]
        minutes = typed[-1] if typed else self.get(TIMEOUT_KEY)
        if minutes is None:
            return None
        if type(minutes) not in (int, float) or not 0 < minutes < math.inf:
            raise ConfigError(f"{TIMEOUT_KEY}={minutes}: use a number of minutes above 0")
        return 60 * float(minutes)

    @cached_property
    def config(self) -> DictConfig:
        """It holds `hydra` alone, and no command line, so a launcher may save it."""
        lines = [_for_hydra(each) for each in self.assignments if each.key != TIMEOUT_KEY]
        with short_errors("Hydra"):
            config = self.loader.load_configuration(
                self._library.primary, [*map(str, self._overlays), *lines], RunMode.MULTIRUN
            )
        with open_dict(config):
            for key in set(config) - {"hydra"}:
                del config[key]
        config.hydra.overrides.merge_with({"hydra": [], "task": []})
        return config

    @cached_property
    def with_job_config(self) -> DictConfig:
        """For hydra.run.dir=runs/${model.name}, and for printing. Keys are hidden."""
        fixed = [each for each in self._job if not each.swept]
        config = OmegaConf.create(as_job_config(lay_out(self._library, fixed), resolve=False))
        config.hydra = copy.deepcopy(self.config.hydra)
        public = [hide_keys(str(each)) for each in self._job if not each.literal]
        config.hydra.overrides.task = public
        config.hydra.overrides.hydra = [hide_keys(str(each)) for each in self.assignments]
        config.hydra.job.override_dirname = ",".join(sorted(public))
        return config

    def _set_by_files(self) -> list[str]:
        if not self._library.has_users_files(self._overlays):
            return []
        files = self._library.compose({}, self._overlays)
        chosen = files.listed.overrides.known_choices.items()
        groups = [g for g, option in chosen if option not in (None, "basic", "default")]
        keys = [*map(filled_by, groups), *(key for key, _ in leaves(files.hydra))]
        return [key for key in keys if is_hydra_key(key)]


def _no_such_plugin(group: str, option: str) -> ConfigError:
    if option in PLUGINS[group]:
        return ConfigError(f"{group}={option} needs the package {PLUGINS[group][option][1]}")
    return ConfigError(f"{group}={option}: use one of {', '.join(PLUGINS[group])}")


def _for_hydra(assignment: Assignment) -> str:
    if assignment.deletes:
        return str(assignment)
    if assignment.key in TEXT_KEYS and not assignment.text.startswith(("'", '"')):
        return f"{assignment.key}={QuotedString(assignment.text, Quote.double).with_quotes()}"
    prefix = "++" if assignment.adds and "/" not in assignment.key else ""
    return f"{prefix}{assignment.key}={assignment.text}"
