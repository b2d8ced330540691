"""Arguments whose lists and objects are nested tags, as in XML. Only the schema knows the types."""

from functools import cache
from typing import Any, NamedTuple

from framework.config.forms import ToolForm
from framework.frontend.chat.schemas import Schema, branches, member, typed, types_in

Element = str | list[tuple[str, "Element"]]  # its text, or its children by key


class Tags(NamedTuple):
    """The texts before a key, and after it. Each tag starts as an opening one does."""

    opens: str
    closes: str
    ends: str


@cache
def tags_of(form: ToolForm) -> Tags:
    opening, _, closing = form.argument.partition("{value}")
    opens, _, ends = opening.partition("{key}")
    return Tags(opens, closing.partition("{key}")[0], ends)


def value_of(element: Element, schema: Any, root: Schema, item: str) -> Any:
    """`item` is the key of a list's entries."""
    options = branches(schema, root)
    types = types_in(options)
    if isinstance(element, str):
        if types and not element.strip():
            return _blank(element, options)
        return typed(element, types)
    only_items = all(key == item for key, _ in element)
    if only_items and ("array" in types or "object" not in types or len(element) > 1):
        return [
            value_of(child, _entry(options, index), root, item)
            for index, (_, child) in enumerate(element)
        ]
    return {key: value_of(child, member(options, key), root, item) for key, child in element}


def _entry(options: list[Schema], index: int) -> Schema:
    found = []
    for each in options:
        if isinstance(leading := each.get("prefixItems"), list) and index < len(leading):
            found.append(leading[index])
        elif each.get("type") == "array":
            found.append(each.get("items"))
    return {"anyOf": found}


def _blank(text: str, options: list[Schema]) -> Any:
    """An empty list, an empty object and a list's null are all written as nothing."""
    types = {each["type"] for each in options}
    for kind, forbids, empty in (("array", "minItems", list), ("object", "required", dict)):
        allowed = any(each["type"] == kind and not each.get(forbids) for each in options)
        if allowed and not (text and "string" in types):
            return empty()
    return None if "null" in types and "string" not in types else text
