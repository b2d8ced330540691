"""A saved deployment: options of groups, and values laid over them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.config.convert import nearest
from framework.config.library import GROUPS, Library, read_yaml
from framework.config.tree import leaves
from framework.errors import ConfigError


@dataclass
class Recipe:
    choices: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key

    def choose(self, group: str, option: str) -> None:
        """Values meant for the earlier option go with it: its model.path is another model."""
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
    recipe.values.update(leaves(values))


def _group(key: str, file: Path) -> str:
    group = key.removeprefix("override").strip(" /")
    if group not in GROUPS:
        hint = nearest(group, GROUPS) or f"one of {', '.join(GROUPS)}"
        raise ConfigError(f"{file}: {group} in the defaults is not a group; use {hint}")
    return group
