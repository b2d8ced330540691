"""Overrides in, a frozen `Config` out. Hydra, OmegaConf and the environment stop here."""

import os
from collections.abc import Mapping, Sequence
from contextlib import chdir
from functools import cache
from typing import Any

from msgspec import Struct, structs

from framework.config.convert import HIDDEN, SECRET_KEYS, convert
from framework.config.layers import lay_out
from framework.config.library import GROUPS, PRIMARY, Library
from framework.config.overrides import as_override, read_assignments
from framework.config.schema import OPEN_GROUPS, Catalog, Config
from framework.config.tree import Tree, select
from framework.errors import ConfigError


class Origin(Struct, frozen=True):
    """A command line, less its keys and prompt: enough to run it again, or a variant of it."""

    overrides: tuple[str, ...]
    config_dirs: tuple[str, ...]
    folder: str  # where its relative paths start
    config_name: str = PRIMARY

    @property
    def flags(self) -> list[str]:
        named = [f"--config-name={self.config_name}"] if self.config_name != PRIMARY else []
        return [*(f"--config-dir={folder}" for folder in self.config_dirs), *named]

    def changed(self, values: Mapping[str, Any]) -> "Origin":
        """Choosing a group drops all earlier values for that group, an experiment's too."""
        groups = tuple(f"{key}." for key in values if key in GROUPS)
        kept = [
            str(each)
            for each in read_assignments(self.overrides)
            if each.key not in values and not each.key.startswith(groups)
        ]
        deletions = [f"~{key}" for key in values if key in GROUPS]
        changes = map(as_override, values, values.values())
        return structs.replace(self, overrides=(*kept, *deletions, *changes))

    def compose(self) -> "Composed":
        with chdir(self.folder):
            return compose(self.overrides, self.config_dirs, self.config_name)


class Composed(Config, frozen=True, kw_only=True):
    origin: Origin
    choices: dict[str, str]  # the options that anything but conf/partita.yaml chose, by group


def compose(
    overrides: Sequence[str] = (), config_dirs: Sequence[str] = (), config_name: str = PRIMARY
) -> Composed:
    library = Library(config_dirs, config_name)
    assignments = read_assignments(overrides)
    layered = lay_out(library, assignments)
    tree = layered.resolved()
    for key, variable in SECRET_KEYS.items():
        if select(tree, key) == HIDDEN:
            raise ConfigError(
                f"{key} is {HIDDEN}, as in a printed config; give it in {variable}, or run "
                f"without one by adding ~{key}"
            )
    tree["task"] = _task(tree["task"])
    tree["model"] = _model(tree["model"])
    tree |= {key: _absolute(tree[key]) for key in ("cache_dir", "input", "output")}
    tree["workload"]["path"] = _absolute(tree["workload"].get("path"))
    tree["parallel"]["expert_counts"] = _absolute(tree["parallel"]["expert_counts"])
    tree["speculative"]["path"] = _folder_or_hub_id(tree["speculative"]["path"])
    if isinstance(adapters := tree["lora"]["adapters"], dict):
        tree["lora"]["adapters"] = {str(name): _absolute(path) for name, path in adapters.items()}
    tree |= {group: _own_keys_apart(group, tree[group]) for group in OPEN_GROUPS}
    tree["catalog"] = _catalog(library)
    public = tuple(str(each) for each in assignments if each.deletes or not each.literal)
    tree["origin"] = Origin(public, tuple(map(str, config_dirs)), os.getcwd(), config_name)
    tree["choices"] = layered.choices
    return convert(tree, Composed)


@cache
def built_in_catalog() -> Catalog:
    return convert(_catalog(Library()), Catalog)


def _own_keys_apart(group: str, values: Tree) -> Tree:
    """Move a plugin's own keys under `options`. Ours have none, so a typo is named at once."""
    target = values.get("_target_")
    if group not in OPEN_GROUPS or not target or str(target).startswith("framework."):
        return values
    common = set(OPEN_GROUPS[group].__struct_encode_fields__) - {"options"}
    own = {key: value for key, value in values.items() if key not in common}
    return {key: value for key, value in values.items() if key in common} | {"options": own}


def _task(values: Tree) -> Tree:
    options = dict(values)
    return {
        "name": options.pop("name"),
        "target": options.pop("_target_", None),
        "options": options,
    }


def _model(values: Tree) -> Tree:
    model = {key: value for key, value in values.items() if key != "name"}
    if isinstance(path := model["path"], str) and path:
        model["preset"] = None
        if model["served_name"] is None:
            model["served_name"] = path
        model["path"] = _folder_or_hub_id(path)
    if isinstance(template := model["chat_template"], str) and "{" not in template:
        model["chat_template"] = _absolute(template)
    return model


def _folder_or_hub_id(path: Any) -> Any:
    is_local = isinstance(path, str) and (path.startswith((".", "~")) or os.path.exists(path))
    return _absolute(path) if is_local else path


def _absolute(path: Any) -> Any:
    """Anything but a path is left for `convert` to refuse."""
    return os.path.abspath(os.path.expanduser(path)) if isinstance(path, str) and path else path


def _catalog(library: Library) -> Tree:
    catalog: Tree = {}
    for group in Catalog.__struct_fields__:
        options = (library.option(group, name) for name in library.options(group))
        catalog[group] = {values["name"]: _own_keys_apart(group, values) for values in options}
    return catalog
