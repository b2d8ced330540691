"""How each model family writes tool calls. Parsers, grammars and prompts all read this table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

Text = tuple[str, ...]  # parts, so that a marker which is one token can be told from plain text


@dataclass(frozen=True, kw_only=True)
class ToolForm:
    """A reply with calls is: begin, then `head name middle arguments tail` for each, then end."""

    sign: str  # in a chat template, this text means that the model writes this form
    begin: Text = ()
    head: Text
    middle: Text
    tail: Text = ()
    between: Text = ()
    end: Text = ()
    openers: Text  # calls follow any of these
    fillers: Text = ()  # may come between calls and after them
    bare: bool = False  # a reply that starts with JSON may be calls, with no opener
    as_json: bool = True  # each call is one JSON object, name included

    @cached_property
    def markers(self) -> Text:
        """All that must reach the parser, even as a special token."""
        return (*self.openers, *self.fillers, *self.middle)

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text for calls given as (name, arguments in JSON)."""
        written = (
            "".join((*self.head, self.spell(name), *self.middle, arguments, *self.tail))
            for name, arguments in calls
        )
        return "".join((*self.begin, "".join(self.between).join(written), *self.end))

    def spell(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False) if self.as_json else name


_NAME, _ARGUMENTS = '{"name": ', ', "arguments": '
_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

TOOL_FORMS = {
    "deepseek_v3": ToolForm(
        sign="```json",
        begin=(_CALLS_BEGIN,),
        head=(_CALL_BEGIN, "function", SEPARATOR),
        middle=("\n```json\n",),
        tail=("\n```", _CALL_END),
        between=("\n",),
        end=(_CALLS_END,),
        openers=(_CALLS_BEGIN, _CALL_BEGIN),
        fillers=("```", SEPARATOR, _CALL_END, _CALLS_END),
        as_json=False,
    ),
    "deepseek_v31": ToolForm(
        sign=_CALL_BEGIN,
        begin=(_CALLS_BEGIN,),
        head=(_CALL_BEGIN,),
        middle=(SEPARATOR,),
        tail=(_CALL_END,),
        end=(_CALLS_END,),
        openers=(_CALLS_BEGIN, _CALL_BEGIN),
        fillers=(_CALL_END, _CALLS_END),
        as_json=False,
    ),
    "mistral_v11": ToolForm(
        sign="[ARGS]",
        head=("[TOOL_CALLS]",),
        middle=("[ARGS]",),
        openers=("[TOOL_CALLS]",),
        fillers=("[CALL_ID]",),
        as_json=False,
    ),
    "mistral": ToolForm(
        sign="[TOOL_CALLS]",
        begin=("[TOOL_CALLS]", "["),
        head=(_NAME,),
        middle=(_ARGUMENTS,),
        tail=("}",),
        between=(", ",),
        end=("]",),
        openers=("[TOOL_CALLS]",),
        fillers=("[", ",", "]"),
    ),
    "granite": ToolForm(
        sign="<|tool_call|>",
        begin=("<|tool_call|>", "["),
        head=(_NAME,),
        middle=(_ARGUMENTS,),
        tail=("}",),
        between=(", ",),
        end=("]",),
        openers=("<|tool_call|>", "<tool_call>"),
        fillers=("[", ",", "]"),
        bare=True,
    ),
    "llama3": ToolForm(
        sign="<|start_header_id|>",
        head=(_NAME,),
        middle=(', "parameters": ',),
        tail=("}",),
        between=("; ",),
        openers=("<|python_tag|>",),
        fillers=(";", ","),
        bare=True,
    ),
    "hermes": ToolForm(
        sign="<tool_call>",
        head=("<tool_call>", "\n" + _NAME),
        middle=(_ARGUMENTS,),
        tail=("}\n", "</tool_call>"),
        between=("\n",),
        openers=("<tool_call>",),
        fillers=("</tool_call>",),
    ),
}


def detect_tool_form(template: str) -> ToolForm:
    """The form that a template writes. A model with none is told about the Hermes form."""
    if _CALL_BEGIN in template:
        names = ["deepseek_v3", "deepseek_v31"]
    else:
        names = ["mistral_v11", "mistral", "granite", "hermes", "llama3"]
    forms = (TOOL_FORMS[name] for name in names)
    return next((form for form in forms if form.sign in template), TOOL_FORMS["hermes"])
