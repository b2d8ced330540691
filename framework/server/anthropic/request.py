"""The body of /v1/messages, as a job."""

import json
import math
from typing import Any, Literal

from msgspec import Struct

from framework.frontend.chat.messages import Chat, Function, Tool
from framework.frontend.checks import check_range
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.frontend.model import ServedModel
from framework.frontend.options import set_effort
from framework.frontend.request import Job, Params
from framework.server.anthropic.content import read_messages
from framework.server.history import type_of
from framework.server.wire import read_body

# Fields that change nothing about a reply.
_HARMLESS = frozenset({"metadata", "service_tier", "speed", "cache_control", "inference_geo"})
_KEEP_THOUGHTS = {"type": "clear_thinking_20251015", "keep": "all"}  # an edit that edits nothing


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: list[dict[str, Any]] = []
    strict: bool | None = None


class ToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: Format | None = None


class ContextManagement(Struct, forbid_unknown_fields=True):
    edits: list[Any] | None = None


class MessagesBody(Params, kw_only=True):
    messages: list[Any]
    system: str | list[Any] = ""
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[Any] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] = {}


def read_messages_body(body: Any) -> MessagesBody:
    asked = read_body(body, MessagesBody, _HARMLESS)
    edits = asked.context_management and asked.context_management.edits
    if any(edit != _KEEP_THOUGHTS for edit in edits or ()):
        raise RequestError("context_management.edits", "this server does not edit a history")
    return asked


def read_job(asked: MessagesBody, model: ServedModel) -> tuple[Job, dict[str, str]]:
    """The job, and the body's names for its fields."""
    names: dict[str, str] = {}
    config = asked.output_config or OutputConfig()
    for field, own, value in (
        ("stop_sequences", "stop", asked.stop_sequences or None),
        ("output_config.format", "json_schema", config.format and config.format.schema),
        ("output_format", "json_schema", asked.output_format and asked.output_format.schema),
    ):
        if value is not None:
            if getattr(asked, own) not in (None, []):
                raise RequestError(field, f"cannot be used with {names.get(own, own)}")
            setattr(asked, own, value)
            names[own] = field
    chat = Chat(
        messages=read_messages(asked.system, asked.messages),
        tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(asked.tools)],
        chat_template_kwargs=asked.chat_template_kwargs,
    )
    if asked.tool_choice:
        _set_tool_choice(chat, asked.tool_choice)
    _set_thinking(chat, model, asked.thinking, config.effort)
    _set_prefill(chat, asked)
    return Job(prompt=chat, params=asked), names | {"thinking_budget": "thinking.budget_tokens"}


def fit_to_context(job: Job) -> None:
    """Make `max_tokens` a ceiling that the context may lower, as Anthropic does.

    A client cannot leave it out, and sends 16,384 or 128,000 for a model that it does not know.
    """
    params = job.params
    if params.max_tokens is None:
        raise RequestError("max_tokens", "is required")
    check_range("max_tokens", params.max_tokens, 0, math.inf)
    check_range("min_tokens", params.min_tokens, 0, params.max_tokens)
    # With -1 the prompt is cut to make room for all of `max_tokens`, so that stays as it is.
    if params.max_tokens and params.truncate_prompt_tokens != -1:
        job.default_max_tokens, params.max_tokens = params.max_tokens, None


def _tool(given: Any, place: str) -> Tool:
    type_of(given, place, ["custom"], default="custom")
    tool = convert(given, _Tool, place)
    examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    function = Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
    return Tool(type="function", function=function)


def _set_tool_choice(chat: Chat, choice: ToolChoice) -> None:
    chat.parallel_tool_calls = not choice.disable_parallel_tool_use
    if choice.type != "tool":
        chat.tool_choice = "required" if choice.type == "any" else choice.type
    elif choice.name is None:
        raise RequestError("tool_choice.name", "is required")
    else:
        chat.tool_choice = Tool(type="function", function=Function(name=choice.name))


def _set_thinking(
    chat: Chat, model: ServedModel, thinking: Thinking | None, effort: str | None
) -> None:
    if thinking:
        effort = "none" if thinking.type == "disabled" else effort or "medium"
    set_effort(chat, model, effort)
    if thinking and thinking.type == "enabled":
        if thinking.budget_tokens is None or thinking.budget_tokens < 0:
            raise RequestError("thinking.budget_tokens", "must be given, and be 0 or more")
        chat.thinking_budget = thinking.budget_tokens


def _set_prefill(chat: Chat, asked: MessagesBody) -> None:
    """A final assistant turn is the start of the reply."""
    if not chat.messages or (last := chat.messages[-1]).role != "assistant":
        return
    if last.tool_calls:
        raise RequestError("messages", "the last tool_use has no tool_result")
    if not last.content:
        chat.messages.pop()
        return
    held = any(each is not None for each in (asked.json_schema, asked.regex, asked.grammar))
    if held:  # the grammar would start over after the given text
        raise RequestError("messages", "cannot end with an assistant turn under an output format")
    chat.continue_final_message = True
