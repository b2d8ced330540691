"""The grammar of one function's arguments, from its schema, as a tool form writes them."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from framework.config.forms import ToolForm
from framework.frontend.chat.elements import tags_of
from framework.frontend.chat.enforceable import Unenforceable, enforceable, problem_in
from framework.frontend.chat.lark import Lark, literal, regex
from framework.frontend.chat.messages import Function
from framework.frontend.chat.schemas import NOTES, TYPES, Schema, branches, listed_values
from framework.frontend.chat.tool_forms import fill

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
# The keywords that narrow a value of any type, and of each type.
_KEYWORDS = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_OF = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties"},
}
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"[1-9][0-9]{{3}}-({_DAY})|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_WORDS = {"null": '"null" | "None"', "boolean": '"true" | "false" | "True" | "False"'}
_SCALARS = _WORDS | {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?/",
}

Value = Callable[[str, Any], str]  # from the text before a value, and its schema, to a rule


class ArgumentGrammar:
    def __init__(self, lark: Lark, form: ToolForm, function: Function) -> None:
        self._lark, self._form, self._strict = lark, form, bool(function.strict)
        self._root: Schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
        self._nested_rules: dict[str, str] = {}

    def write(self, before: str, after: str) -> str:
        """A call: `before`, the arguments, `after`."""
        lark, form = self._lark, self._form
        # In every form, this refuses a strict oneOf that overlaps: `branches` takes it for anyOf.
        whole = enforceable(self._root, self._strict)
        if form.style in ("object", "json"):
            return f"{lark.fixed(before)} {lark.json(whole)} {lark.fixed(after)}"
        value = self._tagged if form.style == "tags" else self._literal
        value = self._element if form.item else value
        objects = [b for b in branches(self._root, self._root) if b.get("type") == "object"]
        if self._strict and not objects:
            raise Unenforceable("it describes no object")
        # The name comes first, so that the parser follows the arguments of one function alone.
        members = lark.either(self._members(each, after, value) for each in objects or [{}])
        return f"{lark.fixed(before)} {members}"

    def _members(self, schema: Schema, after: str, value: Value) -> str:
        """Properties in their order, the optional ones left out at will."""
        lark, form = self._lark, self._form
        self._check_enforced(schema, set())
        properties = _field(schema, "properties", dict) or {}
        required = [key for key in _field(schema, "required", list) or () if isinstance(key, str)]
        others = schema.get("additionalProperties", True)
        properties = properties | {key: others for key in required if key not in properties}
        head = form.argument.partition("{value}")[0]
        # A separator is one text with what follows it, as the lexer does not go back.
        rest = first = lark.fixed(after)
        if not properties and others is not False:
            start, _, end = head.partition("{key}")
            item = f"{_KEY} {value(end, others)}"
            rest = lark.rule(f"({lark.fixed(form.separator + start)} {item})* {rest}")
            first = lark.either([first, f"{lark.fixed(start)} {item} {rest}"])
        for key in reversed(sorted(properties, key=str.lower) if form.sorted_keys else properties):
            if properties[key] is False:
                continue
            start, optional = fill(head, key=self._spell(key)), key not in required
            opening = f"{value(start, properties[key])} {rest}"
            following = f"{value(form.separator + start, properties[key])} {rest}"
            first = lark.either([opening, *[first] * optional])
            rest = lark.either([following, *[rest] * optional])
        return first

    def _spell(self, key: str) -> str:
        if self._form.style == "literals" and not re.fullmatch(r"[\w.$@-]+", key):
            return (
                f"{self._form.quote}{key}{self._form.quote}" if self._form.quote else literal(key)
            )
        pattern = r"(?!/)[^<>\n]+" if self._form.item else r"[^<>\n]+"
        if self._form.style == "tags" and not re.fullmatch(pattern, key):
            raise Unenforceable(f"this model cannot write an argument named {key!r}")
        return key

    def _tagged(self, before: str, schema: Any) -> str:
        """A string as it is, and any other value in JSON."""
        lark, after = self._lark, self._form.argument.partition("{value}")[2]
        strings, others = self._strings_and_others(schema)
        if strings and others and "{is_string}" not in before:
            strings, others = self._told_apart(strings, others, schema)
        rules = []
        if strings:
            text = lark.text_then(lark.terminal(" | ".join(strings)), after, after.strip())
            rules.append(f"{lark.fixed(fill(before, is_string='true'))} {text}")
        if others:
            values = lark.either(map(self._json, others))
            start = lark.fixed(fill(before, is_string="false"))
            rules.append(f"{start} {values} {lark.fixed(after)}")
        return lark.either(rules)

    def _element(self, before: str, schema: Any) -> str:
        """A value whose lists and objects are tags too. After a free key, any key may close it."""
        lark, tags = self._lark, tags_of(self._form)
        rest = before.partition(tags.opens)[2]
        closing = lark.fixed(rest) if rest else f"{_KEY} {lark.fixed(tags.ends)}"
        return f"{lark.fixed(before)} {self._nested(schema, self._contents)} {closing}"

    def _contents(self, schema: Any) -> list[str]:
        """The ways to fill an element, each as far as the key of its closing tag."""
        lark, tags, item = self._lark, tags_of(self._form), self._form.item
        strings, others = self._strings_and_others(schema)
        scalars = [each for each in others if each["type"] in _SCALARS]
        objects, arrays = ([o for o in others if o["type"] == kind] for kind in ("object", "array"))
        if not self._names_a_type(schema):
            arrays = []  # the free keys of an object may be a list's too
        like_list = any(item in (_field(each, "properties", dict) or [item]) for each in objects)
        if self._strict and arrays and like_list:
            raise Unenforceable("this model may write that object as it writes a list")
        rules = [self._members(each, tags.closes, self._element) for each in objects]
        for each in arrays:
            least, most = self._item_counts(each)
            entries = ""
            if most != 0 and each.get("items") is not False:
                entry = self._element(f"{tags.opens}{item}{tags.ends}", each.get("items"))
                entries = f"({entry}){{{least},{'' if most is None else most}}}"
            rules.append(f"{entries} {lark.fixed(tags.closes)}")
        if strings:
            strings = self._told_apart(strings, others, schema)[0] if others else strings
            text = lark.terminal(" | ".join(strings))
            rules.append(lark.text_then(text, tags.closes, tags.opens))
        elif scalars:
            rules.append(f"{lark.either(map(self._json, scalars))} {lark.fixed(tags.closes)}")
        return rules

    def _told_apart(
        self, strings: list[str], others: list[Schema], schema: Any
    ) -> tuple[list[str], list[Schema]]:
        """Bare text and other values start alike, so scalars join the text's terminal."""
        text = f"({' | '.join(strings)})"
        nested = [each for each in others if each["type"] not in _SCALARS]
        scalars = [self._scalar(each) for each in others if each["type"] in _SCALARS]
        if nested and self._names_a_type(schema):
            text += r" & ~/\s*[\[{(](?s:.*)/"
        else:
            for each in nested:
                self._check_enforced(each, set())
            nested = []
        return [self._lark.terminal(text), *scalars], nested

    def _scalar(self, schema: Schema) -> str:
        self._check_enforced(schema, {"enum", "const"})
        values = listed_values(schema)
        if not values:
            return _SCALARS[schema["type"]]
        return " | ".join(literal(json.dumps(value)) for value in values)

    def _literal(self, before: str, schema: Any) -> str:
        if self._form.quote:
            return f"{self._lark.fixed(before)} {self._quoted(schema)}"
        values = self._lark.either(map(self._json, self._typed_branches(schema)))
        return f"{self._lark.fixed(before)} {values}"

    def _quoted(self, schema: Any) -> str:
        """A value whose strings, at any depth, lie between quoting tokens."""
        return self._nested(schema, lambda s: map(self._quoted_branch, self._typed_branches(s)))

    def _nested(self, schema: Any, ways: Callable[[Any], Iterable[str]]) -> str:
        """One rule for each schema, which may hold itself."""
        key = json.dumps(schema)
        if key not in self._nested_rules:
            name = self._nested_rules[key] = self._lark.reserve()
            options = self._lark.either(ways(schema))
            self._lark.lines.append(f"{name}: {options}")
        return self._nested_rules[key]

    def _quoted_branch(self, schema: Schema) -> str:
        lark, quote = self._lark, self._form.quote or ""
        if schema["type"] == "string":
            return f"{lark.fixed(quote)} {lark.text_then(self._string(schema), quote, quote)}"
        if schema["type"] == "object":
            return f'"{{" {self._members(schema, "}", self._literal)}'
        if schema["type"] != "array":
            return self._json(schema)
        least, most = self._item_counts(schema)
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item, comma = self._quoted(schema.get("items")), lark.fixed(self._form.separator)
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({comma} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _typed_branches(self, schema: Any) -> list[Schema]:
        typed: list[Schema] = []
        for each in branches(schema, self._root) or [{}]:
            known = each.get("type") in TYPES
            typed += [each] if known else [each | {"type": kind} for kind in TYPES]
        return [each for each in typed if listed_values(each) != []] or typed

    def _names_a_type(self, schema: Any) -> bool:
        return any(each.get("type") for each in branches(schema, self._root))

    def _strings_and_others(self, schema: Any) -> tuple[list[str], list[Schema]]:
        """A terminal for each branch that is a string, and the other branches as they are."""
        options = self._typed_branches(schema)
        strings = [self._string(each) for each in options if each["type"] == "string"]
        return strings, [each for each in options if each["type"] != "string"]

    def _item_counts(self, array: Schema) -> tuple[int, int | None]:
        """The fewest and the most entries that an array may have."""
        self._check_enforced(array, {"items", "minItems", "maxItems"})
        return _field(array, "minItems", int) or 0, _field(array, "maxItems", int)

    def _json(self, schema: Schema) -> str:
        if schema["type"] in _WORDS and not schema.keys() & _KEYWORDS:
            return _WORDS[schema["type"]]
        schema = {key: value for key, value in schema.items() if key not in NOTES}
        if '"$ref"' in json.dumps(schema):
            schema = _rebased(schema) | {"$defs": {"root": _rebased(self._root)}}
        return self._lark.json(enforceable(schema, self._strict))

    def _string(self, schema: Schema) -> str:
        """A terminal for the text of a string."""
        kinds = ["ANY"]
        if texts := listed_values(schema):
            kinds.append(f"({' | '.join(map(literal, texts))})")
        least, most = _field(schema, "minLength", int) or 0, _field(schema, "maxLength", int)
        patterns = []
        if least or most is not None:
            patterns.append(f"(?s:.{{{least},{'' if most is None else most}}})")
        if (pattern := _field(schema, "pattern", str)) is not None:
            patterns.append(_whole(pattern))
        known = _FORMATS.get(_field(schema, "format", str))
        enforced = {"enum", "const", *_KEYWORDS_OF["string"]}
        self._check_enforced(schema, enforced if known else enforced - {"format"})
        for each in [*patterns, *([known] if known else [])]:
            if (problem := problem_in(f"start: {regex(each)}")) is None:
                kinds.append(regex(each))
            elif self._strict:
                raise Unenforceable(problem)
        return self._lark.terminal(" & ".join(kinds))

    def _check_enforced(self, schema: Schema, enforced: set[str]) -> None:
        """Refuse a strict schema that narrows a value by a keyword outside `enforced`."""
        narrowing = _KEYWORDS | _KEYWORDS_OF.get(schema.get("type", "object"), set())
        if self._strict and (left := sorted(schema.keys() & narrowing - enforced)):
            raise Unenforceable(f"{', '.join(left)} cannot be enforced there in this model's calls")


def _field(schema: Schema, key: str, kind: type) -> Any:
    return value if type(value := schema.get(key)) is kind else None


def _whole(pattern: str) -> str:
    """A schema's pattern is searched for, and a terminal is matched whole."""
    options, depth, start = [], 0, 0
    for found in re.finditer(r"\\.|\[(?:\\.|[^\]\\])*\]|[()|]", pattern + "|", re.DOTALL):
        depth += (found[0] == "(") - (found[0] == ")")
        if found[0] == "|" and not depth:
            option, start = pattern[start : found.start()], found.end()
            option = option[1:] if option.startswith("^") else f"(?s:.*){option}"
            anchored = re.search(r"(?<!\\)(\\\\)*\$\Z", option)
            options.append(option[:-1] if anchored else f"{option}(?s:.*)")
    return "|".join(options) if options else pattern


def _rebased(value: Any) -> Any:
    """References into a schema, once that schema lies at `$defs/root` of another."""
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _rebased(item) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/root{target[1:]}"
    return moved
