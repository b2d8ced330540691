"""Nested mappings, addressed by dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any

Tree = dict[str, Any]

ADAPTERS = "lora.adapters"  # its keys are the user's names, which may hold dots


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> Tree:
    result = dict(base)
    for key, value in overlay.items():
        both_nest = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_nest else value
    return result


def nested(key: str, value: Any) -> Tree:
    if key.startswith(f"{ADAPTERS}."):
        key, value = ADAPTERS, {key.removeprefix(f"{ADAPTERS}."): value}
    for name in reversed(key.split(".") if key else ()):
        value = {name: value}
    return dict(value)


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
