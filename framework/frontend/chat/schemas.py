"""What a tool's JSON Schema says about an argument, for forms that write values untyped."""

import json
from typing import Any

from framework.frontend.chat.literals import read_value

Schema = dict[str, Any]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
_NAMES = dict(zip((str, type(None), bool, int, float, list, dict), TYPES, strict=True))
_MOST_STEPS = 2000  # references may form cycles, or multiply
NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a schema, each with one `type`, or with none if it allows any.

    Keywords that cannot be merged stay in the branch, so that a grammar can refuse them.
    """
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found
        each = waiting.pop()
        if not isinstance(each, dict):
            found += [] if each is False else [{}]
        elif (parts := _expand(each, root)) is None:
            found.append(each)
        else:
            waiting += reversed(parts)
    return [{"$ref": "too deep"}]


def _expand(schema: Schema, root: Schema) -> list[Any] | None:
    for key in ("$ref", "allOf", "anyOf", "oneOf"):
        if key not in schema:
            continue
        parts = [_target(schema[key], root)] if key == "$ref" else schema[key]
        if not isinstance(parts, list) or None in parts or (key == "allOf" and len(parts) != 1):
            continue
        rest = {k: v for k, v in schema.items() if k != key and k not in NOTES}
        return [_merged(rest, part) if isinstance(part, dict) else part for part in parts]
    kind = schema.get("type")
    if isinstance(kind, list):
        return [schema | {"type": each} for each in kind if isinstance(each, str)]
    if kind is None and (values := listed_values(schema)):
        return [schema | {"type": each} for each in dict.fromkeys(map(type_of, values))]
    if kind is None and "properties" in schema:
        return [schema | {"type": "object"}]
    return None


def _merged(outer: Schema, inner: Schema) -> Schema:
    clashes = any(outer[key] != inner[key] for key in outer.keys() & inner.keys())
    return outer | inner | ({"allOf": [outer, inner]} if clashes else {})


def _target(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step) if isinstance(target, dict) else None
    return target


def listed_values(schema: Schema) -> list[Any] | None:
    """Those of `const` or `enum` that have the schema's type. None if it lists none."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    kind = schema.get("type")
    kinds = TYPES if kind is None else (kind, "integer") if kind == "number" else (kind,)
    return [value for value in values if type_of(value) in kinds]


def type_of(value: Any) -> str:
    return _NAMES[type(value)]


def member(options: list[Schema], key: str) -> Schema:
    """The schema of an object's member, in any of these branches."""
    found = []
    for each in options:
        if isinstance(properties := each.get("properties"), dict) and key in properties:
            found.append(properties[key])
        elif isinstance(others := each.get("additionalProperties"), dict):
            found.append(others)
    return {"anyOf": found}


def types_in(options: list[Schema]) -> set[str]:
    """The types of these branches. Empty if one of them allows any."""
    kinds = [each.get("type") for each in options]
    return {str(kind) for kind in kinds} if all(kind in TYPES for kind in kinds) else set()


def argument_schema(parameters: Schema, key: str) -> Schema:
    return member(branches(parameters, parameters), key)


def argument_types(parameters: Schema, key: str) -> set[str]:
    """The types that an argument may have. Empty if the schema does not say."""
    return types_in(branches(argument_schema(parameters, key), parameters))


def typed(text: str, types: set[str]) -> Any:
    """The value that untyped text stands for. Text that is no value of those types stays text."""
    try:
        if not types:
            json.loads(text)  # with nothing to go by, `None` or `'a'` is text
        value = read_value(text)
    except (ValueError, RecursionError):
        return text
    kind = type_of(value)
    if kind == "string":
        return text if "string" in types or not types else value
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if fits or "string" not in types else text
