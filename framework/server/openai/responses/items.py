"""Input items, as chat messages."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from framework.frontend.chat.images import NamedImage
from framework.frontend.errors import RequestError, shown
from framework.frontend.json_input import convert
from framework.server.history import History, Piece, pieces_of, text_of, type_of
from framework.server.openai.responses.store import Store
from framework.server.openai.responses.tools import CUSTOM_INPUT

_ITEMS = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "item_reference"),
)
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


# Clients send output items back whole, so an item's other fields are ignored.
class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Reasoning(Struct):
    content: list[Any] = []
    summary: list[Any] = []


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str


class _CallOutput(Struct):
    call_id: str
    output: str | list[Any]


class _Refusal(Struct):
    refusal: str


class _Image(Struct):
    image_url: str | None = None
    file_id: str | None = None


class _Reference(Struct):
    id: str


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id holds its response's id, so that the store needs no table of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def resolve_references(items: list[Any], store: Store) -> list[Any]:
    resolved = []
    outputs: dict[str, dict[str, Any]] = {}  # by response, then by item
    for index, item in enumerate(items):
        place = f"input[{index}]"
        if type_of(item, place, _ITEMS, default="message") == "item_reference":
            name = convert(item, _Reference, place).id
            owner = f"resp_{name.partition('_')[2].partition('_')[0]}"
            if owner not in outputs:
                response = msgspec.json.decode(store.get(owner, f"{place}.id").response)
                outputs[owner] = {each["id"]: each for each in response["output"]}
            # Removed, or a short request could repeat one long item any number of times.
            if (item := outputs[owner].pop(name, None)) is None:
                problem = f"{shown(name)} is not a stored output item, or is named twice"
                raise RequestError(f"{place}.id", problem, 404)
        resolved.append(item)
    return resolved


def add_items(history: History, items: list[Any], field: str) -> None:
    for index, item in enumerate(items):
        place = f"{field}[{index}]"
        match type_of(item, place, _ITEMS, default="message"):
            case "message":
                message = convert(item, _Message, place)
                if message.content == [] and message.role == "user":
                    raise RequestError(f"{place}.content", "must not be empty")
                if message.role == "user":
                    history.user(*pieces_of(message.content, f"{place}.content", _piece))
                else:
                    say = history.assistant if message.role == "assistant" else history.system
                    say(_text(message.content, f"{place}.content"))
            case "reasoning":
                reasoning = convert(item, _Reasoning, place)
                thought = _text(reasoning.content, f"{place}.content")
                if thought := thought or _text(reasoning.summary, f"{place}.summary"):
                    history.thought(thought)
            case "function_call":
                call = convert(item, _FunctionCall, place)
                history.call(call.call_id, call.name, call.arguments)
            case "custom_tool_call":
                custom = convert(item, _CustomCall, place)
                history.call(custom.call_id, custom.name, {CUSTOM_INPUT: custom.input})
            case "function_call_output" | "custom_tool_call_output":
                result = convert(item, _CallOutput, place)
                output = pieces_of(result.output, f"{place}.output", _piece)
                history.result(result.call_id, output, f"{place}.call_id")


def _piece(part: Any, place: str) -> Piece:
    if type_of(part, place, (*_TEXT_PARTS, "refusal", "input_image")) != "input_image":
        return _part(part, place)
    image = convert(part, _Image, place)
    if image.file_id is not None:
        raise RequestError(f"{place}.file_id", "this server keeps no files; send image_url")
    if image.image_url is None:
        raise RequestError(f"{place}.image_url", "is required")
    return NamedImage("image", image=image.image_url, field=place)


def _text(content: str | list[Any], field: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part(part: Any, place: str) -> str:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return convert(part, _Refusal, place).refusal
    return text_of(part, place, _TEXT_PARTS)
