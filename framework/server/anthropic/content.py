"""The system prompt and the content blocks of a request, as chat messages."""

import base64
import re
from typing import Any, Literal

from msgspec import Struct

from framework.frontend.chat.images import NamedImage
from framework.frontend.chat.messages import Message
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.server.history import History, Piece, joined, pieces_of, text_of, type_of

SIGNATURE = "partita:"  # clients send back only the thoughts that have one

# Claude Code starts its system prompt with this line, which differs in every request.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCKS = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Struct):
    thinking: str
    signature: str = ""


class _Image(Struct):
    source: dict[str, Any]


class _Base64(Struct):
    data: str


class _Url(Struct):
    url: str


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


def read_messages(system: str | list[Any], turns: list[Any]) -> list[Message]:
    if not turns:
        raise RequestError("messages", "must not be empty")
    history = History()
    history.system(_system_text(system, "system"))
    for index, given in enumerate(turns):
        turn, place = convert(given, _Turn, f"messages[{index}]"), f"messages[{index}].content"
        if turn.role == "system":
            history.system(_system_text(turn.content, place))
        else:
            _add_turn(history, turn, place)
    return history.messages()


def signature_with(thought: str) -> str:
    """A thought that is not displayed travels in its signature, to come back next turn."""
    return SIGNATURE + base64.b64encode(thought.encode()).decode()


def _add_turn(history: History, turn: _Turn, field: str) -> None:
    say = history.user if turn.role == "user" else history.assistant
    if isinstance(turn.content, str):
        return say(turn.content)
    if not turn.content and turn.role == "user":
        raise RequestError(field, "must not be empty")
    pieces: list[Piece] = []
    for index, block in enumerate(turn.content):
        place = f"{field}[{index}]"
        match type_of(block, place, _BLOCKS[turn.role]):
            case "text" | "image":
                pieces.append(_piece(block, place))
            case "thinking":
                history.thought(_thought(convert(block, _Thinking, place), place))
            case "tool_use":
                use = convert(block, _ToolUse, place)
                history.call(use.id, use.name, use.input)
            case "tool_result":
                result = convert(block, _ToolResult, place)
                content = pieces_of(result.content, f"{place}.content", _piece)
                content = joined(["Error: ", *content], "") if result.is_error else content
                history.result(result.tool_use_id, content, f"{place}.tool_use_id")
    if pieces or turn.role == "assistant":
        say(*joined(pieces))


def _piece(block: Any, place: str) -> Piece:
    if type_of(block, place, ["text", "image"]) == "text":
        return text_of(block, place, ["text"])
    source, field = convert(block, _Image, place).source, f"{place}.source"
    if type_of(source, field, ["base64", "url"]) == "url":
        return NamedImage("image", image=convert(source, _Url, field).url, field=place)
    return NamedImage("image", image=convert(source, _Base64, field).data, field=place)


def _thought(block: _Thinking, place: str) -> str:
    if block.thinking or not block.signature.startswith(SIGNATURE):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(SIGNATURE), validate=True).decode()
    except ValueError:
        raise RequestError(f"{place}.signature", "is not as this server wrote it") from None


def _system_text(content: str | list[Any], field: str) -> str:
    return "\n".join(filter(None, (_BILLING.sub("", text) for text in _texts(content, field))))


def _texts(content: str | list[Any], field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text_of(block, f"{field}[{index}]", ["text"]) for index, block in enumerate(content)]
