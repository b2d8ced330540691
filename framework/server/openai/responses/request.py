"""The body of /v1/responses, as a job."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from framework.frontend.chat.messages import Chat
from framework.frontend.errors import RequestError
from framework.frontend.model import ServedModel
from framework.frontend.options import HARMLESS, set_effort
from framework.frontend.request import Job, Params
from framework.protocol import LogprobsMode, LogprobsRequest
from framework.server.history import History
from framework.server.openai.common import StreamOptions
from framework.server.openai.responses.items import add_items, resolve_references
from framework.server.openai.responses.store import Store
from framework.server.openai.responses.tools import read_tool, set_tools
from framework.server.wire import read_body

LOGPROBS = "message.output_text.logprobs"  # the other values of `include` name what we never write

# `max_tool_calls` counts only the calls of hosted tools.
_HARMLESS = (HARMLESS - {"store", "metadata"}) | {
    "max_tool_calls",
    "prompt_cache_options",
    "client_metadata",
}


class Format(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ResponsesBody(Params, kw_only=True):
    input: str | list[Any]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    tools: list[Any] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: int = 0
    logprobs_mode: LogprobsMode = "raw"
    truncation: Literal["auto", "disabled"] = "disabled"
    background: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class Request:
    def __init__(self, body: Any, model: ServedModel, store: Store) -> None:
        self.asked = asked = read_body(body, ResponsesBody, _HARMLESS)
        if asked.background:
            raise RequestError("background", "is not supported: stream the response instead")
        if asked.truncation == "auto":
            raise RequestError("truncation", "auto is not supported: shorten the input instead")
        self.field_names = {"messages": "input", "logprobs": "top_logprobs"}
        if asked.max_output_tokens is not None:
            asked.max_tokens = asked.max_output_tokens
            self.field_names["max_tokens"] = "max_output_tokens"
        self._read_format()
        self.tools = [read_tool(tool, f"tools[{index}]") for index, tool in enumerate(asked.tools)]
        history = History()
        history.system(asked.instructions or "")
        self.items = self._read_items(history, store)
        chat = Chat(
            messages=history.messages(),
            parallel_tool_calls=asked.parallel_tool_calls,
            chat_template_kwargs=asked.chat_template_kwargs,
        )
        set_tools(chat, self.tools, asked.tool_choice)
        set_effort(chat, model, asked.reasoning.effort if asked.reasoning else None)
        self.job = Job(prompt=chat, params=asked, logprobs=self._logprobs())

    def settings(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        asked, text = self.asked, self.asked.text or Text()
        return {
            "instructions": asked.instructions,
            "previous_response_id": asked.previous_response_id,
            "max_output_tokens": asked.max_tokens,
            "temperature": asked.temperature,
            "top_p": asked.top_p,
            "top_logprobs": asked.top_logprobs,
            "tools": self.tools,
            "tool_choice": asked.tool_choice,
            "parallel_tool_calls": asked.parallel_tool_calls,
            "text": Text(text.format or Format(type="text"), text.verbosity),
            "reasoning": asked.reasoning,
            "metadata": asked.metadata,
            "store": asked.store,
            "truncation": asked.truncation,
            "background": False,
        }

    def _read_items(self, history: History, store: Store) -> list[Any]:
        """The conversation so far. Earlier `instructions` are no part of it."""
        given, previous = self.asked.input, self.asked.previous_response_id
        if not given and previous is None:
            raise RequestError("input", "must not be empty")
        earlier = []
        if previous is not None:
            earlier = msgspec.json.decode(store.get(previous, "previous_response_id").items)
        if isinstance(given, str):
            given = [{"role": "user", "content": given}] if given else []
        items = resolve_references(given, store)
        add_items(history, earlier, "previous_response_id")
        add_items(history, items, "input")
        return earlier + items

    def _read_format(self) -> None:
        asked = self.asked
        if not asked.text or not (wanted := asked.text.format) or wanted.type == "text":
            return
        if asked.json_schema is not None:
            raise RequestError("text.format", "cannot be used with json_schema")
        if wanted.type == "json_object":
            asked.json_schema = {"type": "object"}
        elif wanted.schema is None:
            raise RequestError("text.format.schema", "is required")
        else:
            asked.json_schema, wanted.name = wanted.schema, wanted.name or "response"
        self.field_names["json_schema"] = "text.format"

    def _logprobs(self) -> LogprobsRequest | None:
        if LOGPROBS not in self.asked.include and not self.asked.top_logprobs:
            return None
        return LogprobsRequest(top=self.asked.top_logprobs, mode=self.asked.logprobs_mode)
