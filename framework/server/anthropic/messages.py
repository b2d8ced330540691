"""/v1/messages and /v1/messages/count_tokens"""

import asyncio
import secrets
from collections.abc import Iterator
from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import CallError, shown
from framework.frontend.frontend import Frontend
from framework.server.anthropic.content import SIGNATURE, signature_with
from framework.server.anthropic.errors import error_body, reword_overflow
from framework.server.anthropic.request import fit_to_context, read_job, read_messages_body
from framework.server.blocks import Block, BlockExchange, Event
from framework.server.connection import Connection
from framework.server.state import State
from framework.server.tokens import MOST_TOKENS

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "pause_turn",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockExchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        asked = read_messages_body(body)
        self._name = self.choose_model(asked)
        job, self.field_names = read_job(asked, self.model)
        fit_to_context(job)
        self.jobs, self.stream = [job], asked.stream
        self._hides_thoughts = bool(asked.thinking and asked.thinking.display == "omitted")
        self._content: list[dict[str, Any]] = []

    def in_own_terms(self, error: CallError) -> CallError:
        return reword_overflow(super().in_own_terms(error))

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        (delta,) = deltas
        self.event(call, delta)
        return self._message(delta.choice) | {"content": self._content} | _stop(delta)

    def error_event(self, error: CallError) -> list[Event]:
        return [error_body(error)]

    def began(self, choice: Choice) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(choice)}

    def opened(self, block: Block) -> Iterator[Event]:
        empty: dict[str, Any] = {"type": "text", "text": ""}
        if block.kind == "thought":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        self._content.append(dict(empty))
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, piece: str, delta: Delta) -> Iterator[Event]:
        if block.kind == "thought" and self._hides_thoughts:
            yield {"type": "ping"}  # or a long thought would look like a dead connection
        else:
            yield _delta(block, *_DELTAS[block.kind], piece)

    def closed(self, block: Block) -> Iterator[Event]:
        content = self._content[block.index]
        if block.kind == "text":
            content["text"] = block.text
        elif block.kind == "call":
            if (arguments := block.arguments()) is None and not block.cut:
                raise _unusable(block)
            content["input"] = arguments or {}
        else:
            hidden = self._hides_thoughts
            content["thinking"] = "" if hidden else block.text
            content["signature"] = signature_with(block.text) if hidden else SIGNATURE
            yield _delta(block, "signature_delta", "signature", content["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, delta: Delta) -> Iterator[Event]:
        stop = _stop(delta)
        if self.blocks[-1].cut and stop["stop_reason"] == "end_turn":
            raise _unusable(self.blocks[-1])
        yield {"type": "message_delta", "delta": stop, "usage": _usage(delta.choice)}
        yield {"type": "message_stop"}

    def _message(self, choice: Choice) -> dict[str, Any]:
        return {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(choice),
        }


async def count_tokens(state: State, connection: Connection) -> None:
    frontend, asked = state.frontend, read_messages_body(await connection.json())
    frontend.adapters.choose(asked.model, asked.lora_path)
    job, _ = await asyncio.to_thread(read_job, asked, frontend.model)
    (prompt,) = await frontend.gate.encode([job], MOST_TOKENS)
    await connection.reply({"input_tokens": len(prompt.ids)})


def _delta(block: Block, kind: str, key: str, piece: str) -> Event:
    delta = {"type": kind, key: piece}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _unusable(call: Block) -> CallError:
    """`input` must be an object, and with an empty one the client would run the tool."""
    problem = f"the model called {shown(call.name)} with arguments that are not a JSON object"
    return CallError(f"{problem}; `strict` on the tool prevents that", 500)


def _stop(delta: Delta) -> dict[str, Any]:
    assert delta.finish
    matched = delta.choice.matched
    if delta.finish == "stop" and isinstance(matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    reason, ceiling = _STOP_REASONS[delta.finish], delta.choice.admitted.job.default_max_tokens
    if delta.finish == "length" and len(delta.choice.tokens) < (ceiling or 0):
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(choice: Choice) -> dict[str, int]:
    """The three input counts add up to the prompt."""
    return {
        "input_tokens": len(choice.prompt) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.tokens),
    }
