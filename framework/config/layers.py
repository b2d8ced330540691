"""Laying the recipe and the command line over what Hydra composes from the files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config.convert import SECRET_KEYS, nearest
from framework.config.library import GROUPS, PRIMARY, Files, Library
from framework.config.overrides import Assignment
from framework.config.recipe import read_recipe
from framework.config.tree import Tree, is_under, leaves, merged, nested, select, without
from framework.errors import ConfigError

OPEN_MAPPINGS = (
    "model.config_overrides.",
    "model.generation_overrides.",
    "task.reference.",
    "lora.adapters.",
    "quant.modules.",
    "workload.fields.",
)
# In the schema, but only in some options' files.
OPTIONAL_KEYS = ("hardware.gpu", "model.preset.quantized")
_ABSENT = object()


@dataclass(frozen=True)
class Layered:
    tree: Tree  # with ${...} still in it
    literals: dict[str, str]  # the prompt and keys, which are never interpolated
    choices: dict[str, str]  # the options that anything but conf/partita.yaml chose, by group

    def resolved(self) -> Tree:
        try:
            tree: Any = OmegaConf.to_container(
                OmegaConf.create(self.tree), resolve=True, throw_on_missing=True
            )
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(rf"{error.full_key}: {cause} (write \${{ for a plain ${{)") from None
        except RecursionError:
            raise ConfigError("a value nests too deeply, or refers to itself with ${...}") from None
        for key, text in self.literals.items():
            tree = _assign(tree, key, text)
        return dict(tree)


def lay_out(library: Library, assignments: Sequence[Assignment]) -> Layered:
    """Later layers win: conf/, experiments, the recipe, keys from the environment, the rest."""
    recipe_name = next((_option(a) for a in reversed(assignments) if a.key == "recipe"), "none")
    recipe = read_recipe(library, recipe_name)
    for each in filter(_chooses_option, assignments):
        recipe.choose(each.key, library.defaults[each.key] if each.deletes else _option(each))

    files = library.compose(recipe.choices, library.overlays(assignments))
    tree = _merge(files)
    for key, value in recipe.values.items():
        _check_key(tree, key, f"recipe={recipe_name}: ")
        tree = _assign(tree, key, value)
    literals = {key: os.environ[name] for key, name in SECRET_KEYS.items() if name in os.environ}
    for each in assignments:
        if each.key == "recipe" or library.overlays([each]):
            continue
        if each.deletes:
            tree = _delete(tree, each, files)
            literals.pop(each.key, None)
        elif each.literal:
            literals[each.key] = each.text
        elif not _chooses_option(each):
            if not each.adds:
                _check_key(tree, each.key)
            tree = _assign(tree, each.key, each.value())
    return Layered(tree, literals, files.choices)


def _merge(files: Files) -> Tree:
    tree: Tree = {}
    for layer in files.layers:
        if layer.is_overlay:
            for key, value in leaves(layer.values):
                tree = _assign(tree, key, value)
        else:
            tree = merged(tree, layer.values)
    return tree


def _chooses_option(assignment: Assignment) -> bool:
    return assignment.key in GROUPS and not assignment.text.startswith("{")


def _option(assignment: Assignment) -> str:
    value = "none" if assignment.deletes else assignment.value()
    return value if isinstance(value, str) else assignment.text


def _delete(tree: Tree, assignment: Assignment, files: Files) -> Tree:
    """A typed config has no holes, so a key that conf/ defines goes back to its default."""
    key = assignment.key
    if (value := select(tree, key, _ABSENT)) is _ABSENT:
        _check_key(tree, key)
        raise ConfigError(f"~{key}: there is no such entry to delete")
    if assignment.text and key not in GROUPS and assignment.value() != value:
        raise ConfigError(f"~{key}: it has another value; to delete any, leave out =value")
    own = [layer for layer in files.layers if not layer.is_overlay]
    default = select(reduce(merged, (layer.values for layer in own)), key, _ABSENT)
    if key not in GROUPS:  # the primary file's null undoes what an option has set, too
        default = next((select(a.values, key, default) for a in own if a.name == PRIMARY), default)
    tree = without(tree, key)
    is_entry = default is _ABSENT or key.startswith(OPEN_MAPPINGS)
    return tree if is_entry else merged(tree, nested(key, default))


def _check_key(tree: Tree, key: str, origin: str = "") -> None:
    if key.startswith(OPEN_MAPPINGS) or is_under(key, OPTIONAL_KEYS):
        return
    if key.startswith("hydra."):
        raise ConfigError(f"{origin}{key} is for the command line, or for an experiment's file")
    known = [name for name, _ in leaves(tree)]
    if any(is_under(name, [key]) for name in known):
        return
    public = [name for name in known if not name.startswith("model.preset.")]
    public += [*GROUPS, "recipe", "experiment"]
    by_last_name = {name.rpartition(".")[2]: name for name in reversed(public)}
    last_name = key.rpartition(".")[2]
    match = by_last_name.get(last_name) or nearest(key, public)
    match = match or by_last_name.get(nearest(last_name, by_last_name) or "")
    hint = f"did you mean {match}?" if match else "docs/configuration.md lists them all"
    raise ConfigError(f"{origin}{key} is not a key; {hint}")


def _assign(tree: Tree, key: str, value: Any) -> Tree:
    if key in (*GROUPS, "scheduler") and not isinstance(value, dict):
        if value is None:  # a heading with nothing under it
            return tree
        raise ConfigError(f"{key} holds keys of its own; docs/configuration.md lists them")
    return merged(tree, nested(key, value))
