"""Finds a checkpoint's tool and reasoning forms, by parsing what its template renders."""

import json
import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from framework.config.forms import ReasoningForm, ToolForm
from framework.frontend.chat.habits import QUESTION, Habits, example_call, example_tool, try_render
from framework.frontend.chat.reply import THINK, ReplyFormat, ReplyParser
from framework.frontend.chat.template import ChatTemplate
from framework.frontend.chat.tool_forms import fill, write_calls

_NAME = "probe_tool"
_TYPES = {"a": "string", "b": "string", "c": "integer", "d": "boolean", "e": "object"}
_HARD = {"a": 'it\'s "x",\n\\y', "b": "12", "c": 3, "d": True, "e": {"f": ["g", 1.5]}}
_SIMPLE = {"c": 3}
_TAUGHT = "hermes"  # to a model whose template knows no tools


def detect_reasoning(
    template: ChatTemplate, forms: Mapping[str, ReasoningForm], declared: Any
) -> ReasoningForm | None:
    """`declared` is the checkpoint's `response_template`."""
    fields = map(_fields(declared).get, ("reasoning_content", "reasoning", "thinking"))
    patterns = (value for field in fields if isinstance(field, dict) for value in field.values())
    text = template.source + " ".join(map(str, patterns)).replace("\\", "")
    # Forms of whole messages first: no reply can be read without them.
    for form in sorted(forms.values(), key=lambda form: (not form.messages, form != THINK)):
        signs = [form.begin] if form.messages else [form.begin, form.end]
        built = form.signs and all(sign in text for sign in form.signs)
        if built or any(sign.strip() in text for sign in signs):
            return form
    return None


def detect_tool_form(
    template: ChatTemplate,
    habits: Habits,
    forms: Mapping[str, ToolForm],
    reasoning_forms: Mapping[str, ReasoningForm],
    declared: Any,
) -> ToolForm | None:
    """None if the model writes calls in a form that is not among `forms`."""
    if habits.writes_calls:
        fits = {}
        for name, form in forms.items():
            reasoning = reasoning_forms.get(form.reasoning or "", THINK)
            if fit := _fit(template, habits, form, reasoning):
                fits[name] = fit
        return forms[max(fits, key=fits.__getitem__)] if fits else None
    if isinstance(field := _fields(declared).get("tool_calls"), dict):
        described = (form for form in forms.values() if _is_declared(form, field))
        # A variant that differs only in white space has no signs, and gives way.
        return max(described, key=lambda form: bool(form.signs), default=None)
    signed = [f for f in forms.values() if f.signs and all(s in template.source for s in f.signs)]
    if signed:
        return min(signed, key=lambda form: (-len(form.signs), form.name))
    return None if habits.lists_tools else forms[_TAUGHT]


def _fit(
    template: ChatTemplate, habits: Habits, form: ToolForm, reasoning: ReasoningForm
) -> tuple[bool, int, int] | None:
    """How well a form fits, if it reads a call back at all. More is better."""
    tool = example_tool(_NAME, _TYPES)
    prompt = try_render(template, [QUESTION], [tool], opens=True)

    def reply(arguments: dict[str, Any]) -> str:
        call = example_call(_NAME, arguments)
        if form.call_id:
            call["id"] = fill(form.call_id, name=_NAME, index=0)
        content = None if habits.needs_null_content else ""
        message = {"role": "assistant", "content": content, "tool_calls": [call]}
        return _after(prompt, try_render(template, [QUESTION, message], [tool]))

    schemas = {_NAME: tool["function"]["parameters"]}
    parser = ReplyParser(ReplyFormat("no", form, schemas, reasoning=reasoning))
    _, content, deltas = parser.feed(reply(_HARD), final=True)
    try:
        arguments = json.loads("".join(delta.arguments for delta in deltas))
    except ValueError:
        return None
    if arguments != _HARD or [delta.name for delta in deltas if delta.name] != [_NAME]:
        return None
    # Forms that differ in spacing or wrapping read each other, but a grammar must write one.
    written = write_calls(form, [(_NAME, _SIMPLE)]).strip()
    return written in reply(_SIMPLE), -len(content), len(written)


def _after(prompt: str, conversation: str) -> str:
    """The reply at the end of a conversation, whose template may open it unlike the prompt."""
    prompt, conversation = (
        text.rpartition(QUESTION["content"])[2] for text in (prompt, conversation)
    )
    shared = commonprefix([prompt, conversation])  # noqa: RUF071 (they are not paths)
    if shared != prompt:
        shared = re.sub(r"<[^<>]*\Z", "", shared)
    return conversation[len(shared) :]


def _fields(declared: Any) -> dict[str, Any]:
    fields = declared.get("fields") if isinstance(declared, dict) else None
    return fields if isinstance(fields, dict) else {}


def _is_declared(form: ToolForm, field: dict[str, Any]) -> bool:
    """Whether the `tool_calls` field of a `response_template` describes this form's calls."""
    text = write_calls(form, [(_NAME, {"a": "b"})])
    try:
        opens = field.get("open") or []
        opens = map(re.escape, [opens] if isinstance(opens, str) else opens)
        found = re.search(field.get("open_pattern") or "|".join(opens) or "(?!)", text, re.DOTALL)
        if not found or found.groupdict().get("name", _NAME) != _NAME:
            return False
        body, options = text[found.end() :].strip(), field.get("content_args") or {}
        if field.get("content") == "xml-inline":
            tag = re.search(options["tag_pattern"], body, re.DOTALL)
            return tag is not None and (tag["key"].strip(), tag["value"].strip()) == ("a", "b")
        if delimiters := options.get("string_delims"):
            return [form.quote] * 2 in delimiters
        if field.get("content") != "json" or form.style not in ("object", "json"):
            return False
        json.JSONDecoder().raw_decode(body)
        return ("name" in found.groupdict()) == (form.style == "json") or text.startswith("{")
    except (re.error, LookupError, TypeError, ValueError, AttributeError):
        return False
