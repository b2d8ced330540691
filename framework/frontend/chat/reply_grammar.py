"""The Lark grammar of a chat reply that must finish a thought, or make well-formed calls."""

import json
from collections.abc import Callable, Mapping, Sequence

from framework.config.forms import ToolForm
from framework.frontend.chat.argument_grammar import ArgumentGrammar
from framework.frontend.chat.enforceable import Unenforceable, problem_in
from framework.frontend.chat.lark import Lark, literal, regex
from framework.frontend.chat.messages import Function
from framework.frontend.chat.reply import ReplyFormat
from framework.frontend.errors import RequestError, shown
from framework.protocol import Grammar

_BOUNDED_SPACE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}


class ReplyGrammar:
    def __init__(self, expected: ReplyFormat, added_ids: Mapping[str, int]) -> None:
        self._expected = expected
        self._lark = Lark({m: added_ids[m] for m in expected.markers if m in added_ids})

    @property
    def can_count_thought(self) -> bool:
        """Tokens are counted up to a token, so the thought's end must start with one."""
        return self._lark.split(self._expected.reasoning.end)[0] in self._lark.ids

    def write(
        self,
        answer: Grammar | None,
        functions: Sequence[Function],
        forced: bool,
        budget: int | None = None,
    ) -> str:
        """The reply is `answer` (any text if None) or calls to `functions`; calls if `forced`.

        A thought may come first, of at most `budget` tokens.
        """
        lark, expected = self._lark, self._expected
        options = []
        if expected.form and functions:
            options.append(self._calls(expected.form, functions, forced, answer))
        if not forced:
            content = lark.rule(_embedded(answer)) if answer else self._free_text()
            options.append(f"{self._answer_header()} {content}")
        start = f"start: {self._thought(budget)} {lark.either(options)}"
        grammar = "\n".join([start, *lark.lines])
        if problem := problem_in(grammar):
            raise ValueError(problem)
        return grammar

    def _thought(self, budget: int | None) -> str:
        lark, form = self._lark, self._expected.reasoning
        if self._expected.thinking == "no":
            return ""
        if budget is None:
            stop = form.messages.end if form.messages else form.end
            thought = lark.text_then("ANY", form.end, stop)
        else:
            token = lark.rule(f"<[^{lark.ids[lark.split(form.end)[0]]}]>")
            thought = (f"{token}{{0,{budget}}} " if budget else "") + lark.fixed(form.end)
        gaps = [""] if form.messages else ["", "\n"]
        thought += "" if form.messages else r" /\n{1,2}/?"
        if self._expected.thinking == "begun":
            return thought
        skipped = rf" | {lark.fixed(form.end)} /\n{{1,2}}/?" if form.bare_end else ""
        return f"({lark.either(lark.fixed(gap + form.begin) for gap in gaps)} {thought}{skipped})?"

    def _answer_header(self) -> str:
        expected = self._expected
        if not expected.reasoning.messages or (expected.continued and expected.thinking == "no"):
            return ""
        return self._lark.fixed(expected.reasoning.messages.answers[0])

    def _calls(
        self, form: ToolForm, functions: Sequence[Function], forced: bool, answer: Grammar | None
    ) -> str:
        lark = self._lark
        before, _, after = form.call.partition("{arguments}")
        head = before.partition("{name}")[0]

        def calls(start: str = "") -> str:
            rest = start + before[len(head) :]
            return lark.either(self._call(form, each, rest, after) for each in functions)

        call, first = calls(), form.begin + head
        opening = f"{lark.fixed(first)} {call}"
        if not forced:
            opening = self._unforced(form, first, call, calls, answer is not None)
        more = ""
        if self._expected.parallel and form.between is not None:
            more = f"({lark.fixed(form.between + head)} {call})*"
        return f"{opening} {more} {lark.fixed(form.end)}"

    def _unforced(
        self, form: ToolForm, first: str, call: str, calls: Callable[[str], str], has_answer: bool
    ) -> str:
        """The first call of a reply that could be an answer instead. Free text may precede it."""
        lark, reasoning = self._lark, self._expected.reasoning
        opener = next(filter(first.startswith, form.openers), None)
        if has_answer and (opener or reasoning.messages):
            return f"{lark.fixed(first)} {call}"
        if reasoning.messages:
            preamble = lark.text_then("ANY", reasoning.end, reasoning.messages.end)
            header = lark.either(map(lark.fixed, reasoning.messages.answers))
            return f"({header} {preamble})? {lark.fixed(first)} {call}"
        if opener:
            return f"{lark.text_then(self._free_text(), first, opener)} {call}"
        # The lexer cannot follow both a bare call and a JSON answer, so calls then need an opener.
        opened = f"{lark.fixed(form.openers[0] + first)} {call}"
        return opened if has_answer else lark.either([opened, calls(first)])

    def _call(self, form: ToolForm, function: Function, before: str, after: str) -> str:
        """From the function's name to the end of the call."""
        start, numbered, before = before.replace("{name}", function.name).rpartition("{index}")
        index = f"{self._lark.fixed(start)} /[0-9]{{1,4}}/ " if numbered else ""
        try:
            return index + ArgumentGrammar(self._lark, form, function).write(before, after)
        except (Unenforceable, RecursionError) as error:
            problem = str(error)[:300] if isinstance(error, Unenforceable) else "nested too deeply"
            raise RequestError(
                "tools", f"the schema of {shown(function.name)} cannot be enforced: {problem}"
            ) from None

    def _free_text(self) -> str:
        """Text that the parser will take for neither a call nor a thought."""
        lark, expected, form = self._lark, self._expected, self._expected.form
        if messages := expected.reasoning.messages:
            return lark.without("ANY", [messages.end, *(form.openers if form else ())])
        starts = [literal(expected.reasoning.begin.strip())] * (expected.thinking == "maybe")
        if starts and expected.reasoning.bare_end:
            starts.append(literal(expected.reasoning.end.strip()))
        if form and form.bare and form.style == "object":
            starts.append(r'/\[?\s*\{\s*"name"/')
        elif form and form.bare:
            head = form.call.partition("{arguments}")[0]
            names = " | ".join(literal(head.replace("{name}", n)) for n in expected.schemas)
            starts.append(rf"{literal(form.begin)} /\s*/ ({names})")
        text = lark.terminal(rf"ANY & ~(/\s*/ ({' | '.join(starts)}) ANY)") if starts else "ANY"
        return lark.without(text, form.openers) if form else text


def _embedded(grammar: Grammar) -> str:
    if grammar.kind == "json_schema":
        return f"%json {json.dumps({'x-guidance': _BOUNDED_SPACE} | json.loads(grammar.text))}"
    if grammar.kind == "regex":
        return regex(grammar.text)
    return f"%lark {{\n{grammar.text}\n}}"
