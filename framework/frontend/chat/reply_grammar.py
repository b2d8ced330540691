"""The Lark grammar of a chat reply that must finish a thought, or make well-formed calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from framework.frontend.chat.messages import Function
from framework.frontend.chat.reply import END_THINK, THINK, ReplyFormat
from framework.frontend.chat.tool_forms import Text, ToolForm
from framework.protocol import Grammar

# Spacing as in the models' training data. Free white space lets a weak model run on in it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDED_SPACE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ReplyGrammar:
    def __init__(self, expected: ReplyFormat, added_ids: Mapping[str, int]) -> None:
        self._expected = expected
        self._added_ids = added_ids
        self._rules = ["ANY: /(?s:.*)/", r"GAP: /\n{1,2}/"]

    def write(self, answer: Grammar | None, functions: Sequence[Function], forced: bool) -> str:
        """The reply is `answer` (any text if None) or calls to `functions`; calls if `forced`."""
        form = self._expected.form
        options = []
        if form and functions:
            options.append(self._calls(form, functions, forced, answer))
        if not forced:
            options.append(_embedded(answer) if answer else self._free_text())
        thought = ""
        if self._expected.thinking == "begun":
            thought = f"{self._text_up_to('thought', END_THINK)} GAP? "
        elif self._expected.thinking == "maybe" and not forced and not answer:
            thought = f"({self._fixed((THINK,))} {self._text_up_to('thought', END_THINK)} GAP?)? "
        rules = [f"option_{index}: {option}" for index, option in enumerate(options)]
        choice = " | ".join(f"option_{index}" for index in range(len(options)))
        return "\n".join([f"start: {thought}({choice})", *rules, *self._rules])

    def _calls(
        self, form: ToolForm, functions: Sequence[Function], forced: bool, answer: Grammar | None
    ) -> str:
        for index, function in enumerate(functions):
            name = self._fixed((form.spell(function.name), *form.middle))
            self._rules.append(f"call_{index}: {name} arguments_{index} {self._fixed(form.tail)}")
            self._rules.append(f"arguments_{index}: %json {json.dumps(_arguments(function))}")
        self._rules.append(f"call: {' | '.join(f'call_{i}' for i in range(len(functions)))}")
        first = (*form.begin, *form.head)
        opening = self._fixed(first)
        if not forced and first[0] not in form.openers:
            # The lexer cannot follow both a bare call and a JSON answer, so then calls say so.
            opening = f"{self._fixed(form.openers[:1])}{'' if answer else '?'} {opening}"
        elif not forced and not answer:
            opening = f"{self._text_up_to('preamble', first[0])} {self._fixed(first[1:])}"
        more = f"({self._fixed(form.between + form.head)} call)*" if self._expected.parallel else ""
        return f"{opening} call {more} {self._fixed(form.end)}"

    def _free_text(self) -> str:
        """Text that the parser will not take for a call."""
        form = self._expected.form
        assert form
        opens = [f"/(?s:.*)/ {json.dumps(opener)} /(?s:.*)/" for opener in form.openers]
        if form.bare:
            opens.append(r'/\s*\[?\s*\{\s*"name"(?s:.*)/')
        self._rules.append(f"FREE: ANY & ~({' | '.join(opens)})")
        return "FREE"

    def _text_up_to(self, rule: str, marker: str) -> str:
        if marker in self._added_ids:
            self._rules.append(f"{rule.upper()}: ANY & ~(ANY {json.dumps(marker)} ANY)")
            self._rules.append(f"{rule}: {rule.upper()} {self._fixed((marker,))}")
        else:
            self._rules.append(f"{rule}[lazy]: ANY {json.dumps(marker)}")
        return rule

    def _fixed(self, parts: Text) -> str:
        """Added tokens go by id, as a grammar's text never matches a special token."""
        ids = self._added_ids
        return " ".join(f"<[{ids[p]}]>" if p in ids else json.dumps(p) for p in parts)


def _arguments(function: Function) -> dict[str, Any]:
    return {"x-guidance": _SPACING, **(function.parameters or _NO_ARGUMENTS), "type": "object"}


def _embedded(grammar: Grammar) -> str:
    if grammar.kind == "json_schema":
        return f"%json {json.dumps({'x-guidance': _BOUNDED_SPACE} | json.loads(grammar.text))}"
    if grammar.kind == "regex":
        return f"/{regex_to_lark(grammar.text)}/"
    return f"%lark {{\n{grammar.text}\n}}"
