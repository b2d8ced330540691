"""The YAML files on the search path, read through Hydra without its global state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from framework.config.convert import nearest
from framework.config.overrides import Assignment
from framework.config.schema import Config
from framework.config.tree import Tree, merged, nested
from framework.config.yaml_files import Repository, read_yaml, short_errors
from framework.errors import ConfigError

# The wheel holds the folder inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
PRIMARY = "partita"
GROUPS = (
    "task",
    "model",
    "quant",
    "attention",
    "moe",
    "sampler",
    "cache",
    "speculative",
    "lora",
    "hardware",
    "parallel",
    "workload",
    "slo",
    "server",
)
# A folder of one of these names on the search path holds no overlays.
NOT_OVERLAYS = {*Config.__struct_fields__, "recipe", "hydra"} - {"scheduler"}


@dataclass(frozen=True)
class Layer:
    """One file of Hydra's defaults list."""

    name: str
    values: Tree  # from the root of the config
    is_overlay: bool  # an experiment or a user's primary file, as against a group's option


@dataclass(frozen=True)
class Files:
    layers: list[Layer]  # the later wins
    choices: dict[str, str]  # the options that anything but conf/partita.yaml chose, by group
    hydra: Tree  # what these files set of Hydra's own keys
    listed: DefaultsList


class Library:
    """Hydra's public `compose` raises inside another Hydra program, and would check our files
    against that program's schemas. So this holds a repository of its own."""

    def __init__(self, config_dirs: Sequence[str] = (), primary: str = PRIMARY) -> None:
        self.folders = [*(Path(folder).expanduser().absolute() for folder in config_dirs), BUILT_IN]
        self.primary, self.defaults = primary, _default_options()
        self.search_path = create_config_search_path(None)
        for folder in reversed(self.folders):
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder}: there is no such folder")
            self.search_path.prepend("main", f"file://{folder}")
        self.repository = Repository(self.search_path)
        self._cached = CachingConfigRepository(self.repository)

    def overlays(self, assignments: Sequence[Assignment]) -> list[Assignment]:
        """The assignments that choose from a group other than ours, as +experiment=name does."""
        return [
            each
            for each in assignments
            if "." not in each.key
            and each.key.partition("/")[0] not in NOT_OVERLAYS
            and not each.text.startswith("{")
            and self.options(each.key)
        ]

    def has_users_files(self, overlays: Sequence[Assignment]) -> bool:
        """Only such files can set Hydra's own keys, whose defaults take time to load."""
        return bool(overlays) or len(self.folders) > 1

    def options(self, group: str) -> list[str]:
        files = (file for folder in self.folders for file in (folder / group).glob("[!.]*.yaml"))
        return sorted({file.stem for file in files})

    def file(self, group: str, option: str) -> Path:
        for folder in self.folders:
            if (file := folder / group / f"{option}.yaml").is_file():
                return file
        options = self.options(group)
        match = nearest(option, options)
        hint = f"did you mean {group}={match}? " if match else ""
        if group == "model" and "/" in option:
            hint = f"for a folder or a hub id, write model.path={option}. "
        raise ConfigError(f"{group}={option} is not an option; {hint}options: {', '.join(options)}")

    def compose(self, choices: Mapping[str, str], overlays: Sequence[Assignment] = ()) -> Files:
        """The primary config with these options. Each option's name goes under `<group>.name`."""
        for group, option in choices.items():
            self.file(group, option)  # for its hint
        for each in overlays:
            if not each.deletes and isinstance(name := each.value(), str) and "/" not in name:
                self.file(each.key, name)
        lines = [*(f"{group}='{option}'" for group, option in choices.items()), *map(str, overlays)]
        listed, layers = self._load(self.primary, lines, self.has_users_files(overlays))
        chosen = {g: str(o) for g, o in listed.overrides.known_choices.items() if g in GROUPS and o}
        if missing := [group for group in GROUPS if group not in chosen]:
            raise ConfigError(
                f"{self.primary}.yaml chooses no {missing[0]}; list {PRIMARY} first in its defaults"
            )
        names = {g: {"name": option} for g, option in chosen.items() if g not in ("server", "slo")}
        hydra: Tree = {}
        for layer in layers:
            hydra = merged(hydra, {"hydra": layer.values.pop("hydra", None) or {}})
        return Files(
            layers=[*layers, Layer("names", names, is_overlay=False)],
            choices={g: o for g, o in chosen.items() if g in choices or o != self.defaults[g]},
            hydra=hydra,
            listed=listed,
        )

    def option(self, group: str, option: str) -> Tree:
        values = read_yaml(self.file(group, option))
        if "defaults" in values:
            values = {}
            for layer in self._load(f"{group}/{option}", [], with_hydra=False)[1]:
                values = merged(values, layer.values.get(group, {}))
        return values | {"name": option}

    def _load(
        self, root: str, lines: list[str], with_hydra: bool
    ) -> tuple[DefaultsList, list[Layer]]:
        layers = []
        with short_errors(f"{root}.yaml"):
            overrides = OverridesParser.create().parse_overrides(lines)
            listed = create_defaults_list(
                self._cached, root, overrides, prepend_hydra=with_hydra, skip_missing=False
            )
            for default in listed.defaults:
                name, package = str(default.config_path), default.package or ""
                if not name.startswith("hydra/"):
                    loaded = self._cached.load_config(name)
                    assert loaded is not None
                    values: Any = OmegaConf.to_container(loaded.config)
                    layers.append(_layer(name, package, values))
        return listed, layers


def _layer(name: str, package: str, values: Tree) -> Layer:
    group = package.partition(".")[0]
    if values and group == "experiment":
        raise ConfigError(f"{name}.yaml needs the first line `# @package _global_`")
    is_option = group in GROUPS or name.partition("/")[0] in GROUPS
    return Layer(name, nested(package, values), is_overlay=not is_option and name != PRIMARY)


@cache
def _default_options() -> dict[str, str]:
    entries = read_yaml(BUILT_IN / f"{PRIMARY}.yaml")["defaults"]
    return {group: option for e in entries if isinstance(e, dict) for group, option in e.items()}
