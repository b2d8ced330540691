"""Splitting a chat reply into reasoning, content and tool calls as it arrives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from framework.config.forms import ReasoningForm, ToolForm
from framework.frontend.chat.schemas import Schema
from framework.frontend.chat.tool_forms import markers
from framework.frontend.chat.tool_parser import CallDelta, ToolParser
from framework.frontend.stops import partial_match

Thinking = Literal["no", "maybe", "begun"]  # begun: the prompt ends inside the thought

THINK = ReasoningForm(name="think", begin="<think>", end="</think>")
_LONGEST_HEADER = 256


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What a reply may hold besides content."""

    thinking: Thinking = "no"
    form: ToolForm | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of each tool's arguments
    parallel: bool = True
    reasoning: ReasoningForm = THINK
    continued: bool = False  # the prompt ends inside the reply

    @property
    def markers(self) -> tuple[str, ...]:
        """The markers that must reach the parser, even if they are special tokens."""
        thinks = self.thinking != "no" or self.reasoning.messages
        return (markers(self.reasoning) if thinks else ()) + (
            markers(self.form) if self.form else ()
        )


class ReasoningParser:
    """Takes a leading thought off a reply, with the white space around its text."""

    def __init__(self, form: ReasoningForm, begun: bool, continued: bool) -> None:
        self._begin, self._end, self._begun = form.begin.strip(), form.end.strip(), begun
        self._bare_end = form.bare_end
        self._stage = "thought" if begun and continued else "start"  # then "gap" and "answer"
        self._held = ""
        self._has_text = begun and continued

    @property
    def in_thought(self) -> bool:
        return self._stage == "thought" or (self._stage == "start" and self._begun)

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        if self._stage == "answer":
            return "", text
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage == "start":
            start = text.lstrip()
            if start.startswith(self._begin):
                self._stage, text = "thought", start.removeprefix(self._begin)
            elif self._bare_end and start.startswith(self._end):
                self._stage = "thought"  # of no text
            elif not final and (
                self._begin.startswith(start) or (self._bare_end and self._end.startswith(start))
            ):
                self._held = text
                return "", ""
            else:
                self._stage = "thought" if self._begun else "answer"
        if self._stage == "thought":
            reasoning, text = self._thought(text, final)
        if self._stage == "gap" and (text := text.lstrip()):
            self._stage = "answer"
        return reasoning, text

    def _thought(self, text: str, final: bool) -> tuple[str, str]:
        thought, ended, answer = (text if self._has_text else text.lstrip()).partition(self._end)
        safe = len(thought) if ended or final else partial_match(thought, [self._end])
        reasoning = thought[:safe].rstrip()
        self._has_text |= bool(reasoning)
        if ended:
            self._stage = "gap"
        else:
            self._held = thought[len(reasoning) :]
        return reasoning, answer


class MessageParser:
    """Sorts a reply's messages by their headers. A call's message keeps its header."""

    def __init__(self, form: ReasoningForm, begun: bool, continued: bool) -> None:
        assert form.messages
        self._form, self._messages = form, form.messages
        self._stage = "thought" if begun else "answer" if continued else "header"
        self._held = ""
        self._has_thought = False

    @property
    def in_thought(self) -> bool:
        return self._stage == "thought"

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._held += text
        new = {"thought": "", "answer": ""}
        while True:
            if self._stage == "header":
                if (kept := self._header(final)) is None:
                    break
                new[self._stage] += kept
            body, ended, rest = self._held.partition(self._messages.end)
            safe = len(body) if ended or final else partial_match(body, [self._messages.end])
            new[self._stage] += body[:safe]
            self._held = body[safe:] + rest
            if not ended:
                break
            self._stage = "header"
        return new["thought"], new["answer"]

    def _header(self, final: bool) -> str | None:
        """Read a header. Returns the text to pass on in its place, or None if it is incomplete."""
        messages = self._messages
        before, ended, _ = self._held[:_LONGEST_HEADER].partition(messages.header_end)
        header = (before + ended).lstrip().removeprefix(messages.start)
        if not ended:
            opening = before.lstrip()
            starts = [each.strip()[:3] for each in (messages.start, self._form.begin)]
            starts += [each.strip()[:3] for each in messages.answers]
            if len(before) < _LONGEST_HEADER and any(s.startswith(opening[:3]) for s in starts):
                return None
            if len(before) < _LONGEST_HEADER and not final:
                return None
            self._stage = "answer"  # the model wrote no header
            return ""
        self._held = self._held[len(before + ended) :]
        if header.split() == self._form.begin.split():
            self._stage, again, self._has_thought = "thought", self._has_thought, True
            return "\n" * again
        self._stage = "answer"
        # The usual header may go on, as with the answer's media type.
        usual = re.escape(messages.answers[0].strip().removesuffix(messages.header_end))
        is_content = re.match(rf"\s*{usual}[\s<]", header) or any(
            header.split() == answer.split() for answer in messages.answers
        )
        return "" if is_content else messages.start + header


class ReplyParser:
    def __init__(self, expected: ReplyFormat) -> None:
        self._reasoning: ReasoningParser | MessageParser | None = None
        self._tools = None
        form, begun = expected.reasoning, expected.thinking == "begun"
        if form.messages:
            self._reasoning = MessageParser(form, begun, expected.continued)
        elif expected.thinking != "no":
            self._reasoning = ReasoningParser(form, begun, expected.continued)
        if expected.form:
            self._tools = ToolParser(expected.form, expected.schemas, expected.parallel)

    @property
    def in_thought(self) -> bool:
        """Whether the text fed so far ends inside a thought."""
        return self._reasoning is not None and self._reasoning.in_thought

    @property
    def made_calls(self) -> bool:
        """Whether there were calls, and none was cut short."""
        return self._tools is not None and self._tools.calls > 0 and not self._tools.in_call

    def feed(self, text: str, final: bool) -> tuple[str, str, list[CallDelta]]:
        """The new reasoning, content and calls."""
        reasoning, text = self._reasoning.feed(text, final) if self._reasoning else ("", text)
        content, calls = self._tools.feed(text, final) if self._tools else (text, [])
        return reasoning, content, calls
