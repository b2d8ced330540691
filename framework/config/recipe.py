"""A saved deployment: options of groups, and values laid over them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.config.convert import nearest
from framework.config.library import GROUPS, Library
from framework.config.tree import Tree, leaves, select
from framework.config.yaml_files import read_yaml
from framework.errors import ConfigError


@dataclass
class Recipe:
    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key

    def choose(self, group: str, option: str) -> None:
        """Also drop the earlier option's values: its model.path would name another model."""
        self.choices[group] = option
        self.values = {k: v for k, v in self.values.items() if not k.startswith(f"{group}.")}


def read_recipe(library: Library, name: str) -> Recipe:
    """`name` is an option of the group `recipe`, or the path of a YAML file."""
    recipe = Recipe()
    if name not in ("null", "none"):
        _lay_over(recipe, library, _find(library, name, Path()), parents=())
    return recipe


def _find(library: Library, name: str, folder: Path) -> Path:
    if not name.lower().endswith((".yaml", ".yml")):
        return library.file("recipe", name)
    file = (folder / Path(name).expanduser()).resolve()
    if not file.is_file():
        raise ConfigError(f"recipe={name}: there is no file {file}")
    return file


def _lay_over(recipe: Recipe, library: Library, file: Path, parents: tuple[Path, ...]) -> None:
    if file in parents:
        raise ConfigError(f"{file} lists itself in its defaults")
    if not (values := read_yaml(file)):
        raise ConfigError(f"{file} is empty; a recipe holds lines such as `quant: fp8`")
    defaults = values.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict):
            for key, option in entry.items():
                recipe.choose(_group(str(key), file), str(option))
        elif entry != "_self_":
            _lay_over(recipe, library, _find(library, str(entry), file.parent), (*parents, file))
    for group in GROUPS:
        if isinstance(values.get(group), str):
            recipe.choose(group, values.pop(group))
        elif option := _printed_option(library, group, values):
            recipe.choose(group, option)
    recipe.values.update(leaves(values))


def _printed_option(library: Library, group: str, values: Tree) -> str | None:
    """A printed config has each group's option under `name`, or for a model only its preset."""
    if name := select(values, f"{group}.name"):
        return name if name in library.options(group) else None
    if group == "model" and (path := select(values, "model.preset.path")):
        presets = (library.option(group, option) for option in library.options(group))
        return next((each["name"] for each in presets if select(each, "preset.path") == path), None)
    return None


def primary_as_recipe(library: Library, name: str) -> Path | None:
    """A --config-name whose defaults include nothing, such as a printed config, is a recipe."""
    files = (folder / f"{name}.yaml" for folder in library.folders)
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise ConfigError(f"--config-name {name}: no --config-dir holds {name}.yaml")
    entries = read_yaml(file).get("defaults") or []
    keys = (key for e in entries for key in (e if isinstance(e, dict) else [e]))
    is_recipe = isinstance(entries, list) and all(
        str(key).startswith(("override ", "_self_")) for key in keys
    )
    return file if is_recipe else None


def _group(key: str, file: Path) -> str:
    group = key.removeprefix("override").strip(" /")
    if group not in GROUPS:
        hint = nearest(group, GROUPS) or f"one of {', '.join(GROUPS)}"
        raise ConfigError(f"{file}: {group} in the defaults is not a group; use {hint}")
    return group
