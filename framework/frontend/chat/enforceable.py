"""What a grammar enforces of a tool's schema: all of a strict one, and what it can of others."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from framework.frontend.chat.schemas import Schema

# Spacing as in the models' training data. Free white space lets a weak model run on in it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_REMEMBERED = 8192
_LENIENT = {"lenient": True, "coerce_one_of": True}


class Unenforceable(ValueError):
    """A schema asks for what no grammar in this form can hold."""


def problem_in(lark: str) -> str | None:
    """Why a grammar does not compile, without the lines that llguidance quotes from it."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    if not failed:
        return None
    problem = re.split(r"\n *\d+ \| ", messages[0])[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem)


def enforceable(schema: Schema, strict: bool) -> Schema:
    """The schema for `%json`."""
    options = {"x-guidance": _SPACING if strict else _SPACING | _LENIENT}
    whole = schema | options
    if (problem := _problem(whole)) is None:
        return whole
    if strict or problem.startswith("Invalid type"):  # the second is no JSON Schema at all
        raise Unenforceable(problem)
    for weaker in (_without_bad_patterns(schema), {"type": schema.get("type")}):
        if _problem(weaker | options) is None:
            return dict(weaker | options)
    return options


def _problem(schema: Schema) -> str | None:
    lark = f"start: %json {json.dumps(schema)}"
    return _remembered_problem(lark) if len(lark) <= _LONGEST_REMEMBERED else problem_in(lark)


# A check takes milliseconds, and an agent sends the same tools at every turn.
_remembered_problem = lru_cache(maxsize=2048)(problem_in)


def _without_bad_patterns(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_bad_patterns(item) for item in value]
    if not isinstance(value, dict):
        return value
    dropped = set()
    if isinstance(pattern := value.get("pattern"), str) and _problem({"pattern": pattern}):
        dropped = {"pattern"}
    if "patternProperties" in value:
        dropped |= {"patternProperties", "additionalProperties"}
    return {key: _without_bad_patterns(item) for key, item in value.items() if key not in dropped}
