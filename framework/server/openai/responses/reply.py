"""/v1/responses: output items, and the events that build them."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import CallError, RequestError, shown
from framework.frontend.frontend import Frontend
from framework.server.blocks import Block, BlockExchange, Event
from framework.server.openai.common import logprob_entries
from framework.server.openai.responses.items import item_id
from framework.server.openai.responses.request import Request
from framework.server.openai.responses.store import Store
from framework.server.openai.responses.tools import CUSTOM_INPUT, CustomTool
from framework.server.wire import encode, error_body

# For each type of item: how its id starts, and what its events call its text.
_ITEMS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class Responses(BlockExchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str, store: Store) -> None:
        super().__init__(frontend, body, request_id)
        self._request = request = Request(body, self.model, store)
        self.jobs, self.stream = [request.job], request.asked.stream
        self.field_names = request.field_names
        self._store = store
        self._custom = {tool.name for tool in request.tools if isinstance(tool, CustomTool)}
        # Whoever knows the id can read the response, so the caller's request id will not do.
        self._id = f"resp_{secrets.token_hex(16)}"
        self._response: dict[str, Any] = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.choose_model(request.asked),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        } | request.settings()
        self._output: list[dict[str, Any]] = []
        self._logprobs: list[dict[str, Any]] = []
        self._numbers = itertools.count()

    async def submit(self) -> Call:
        call = await super().submit()
        reply = call.choices[0].admitted.reply
        if self._request.job.logprobs and reply and reply.markers:
            self.frontend.release(call)
            problem = "logprobs cannot be matched to the text beside a thought or tool calls"
            field = "top_logprobs" if self._request.asked.top_logprobs else "include"
            raise RequestError(field, f"{problem}; chat completions give those of every token")
        return call

    def in_own_terms(self, error: CallError) -> CallError:
        if isinstance(error, RequestError) and (error.field or "").startswith("messages["):
            return RequestError("input", error.problem, error.status)  # turns are not items
        return super().in_own_terms(error)

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        return self.event(call, deltas[0])[-1]["response"]

    def error_event(self, error: CallError) -> list[Event]:
        said = error_body(error)["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"code": code, "message": said["message"]}
        response = self._response | {"status": "failed", "output": self._output, "error": failure}
        # OpenAI's client raises only for an event with `error` in it.
        flat = {"type": "error", "sequence_number": next(self._numbers), "param": said["param"]}
        failed = self._event("failed", response=response | {"store": False})
        return [flat | failure | {"error": said}, failed]

    def began(self, choice: Choice) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def opened(self, block: Block) -> Iterator[Event]:
        item = self._item(block, None)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=self._part(block, "", []))

    def grew(self, block: Block, piece: str, delta: Delta) -> Iterator[Event]:
        kind = self._type(block)
        if kind == "message":
            logprobs = logprob_entries(self.model, delta) if delta.logprobs else []
            self._logprobs += logprobs
            yield self._within(block, "output_text.delta", delta=piece, logprobs=logprobs)
        elif kind != "custom_tool_call":  # whose input is known only when its arguments are whole
            yield self._within(block, f"{_ITEMS[kind][1]}.delta", delta=piece)

    def closed(self, block: Block) -> Iterator[Event]:
        kind = self._type(block)
        text = _custom_input(block) if kind == "custom_tool_call" else block.text
        item, done = self._item(block, text), f"{_ITEMS[kind][1]}.done"
        if kind == "function_call":
            yield self._within(block, done, name=block.name, arguments=text)
        elif kind == "custom_tool_call":
            yield self._within(block, "custom_tool_call_input.delta", delta=text)
            yield self._within(block, done, input=text)
        else:
            scores = {"logprobs": self._logprobs} if kind == "message" else {}
            yield self._within(block, done, text=text, **scores)
            yield self._within(block, "content_part.done", part=item["content"][0])
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, delta: Delta) -> Iterator[Event]:
        status = "incomplete" if self.blocks[-1].cut else "completed"
        response = self._response | {"status": status, "output": self._output}
        response["usage"] = self._usage(delta.choice)
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            reason = "max_output_tokens" if delta.finish == "length" else None
            response["incomplete_details"] = {"reason": reason}
        if response["store"]:
            items = encode(self._request.items + self._output)
            response["store"] = self._store.put(self._id, encode(response), items)
        yield self._event(status, response=response)

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if block.name in self._custom else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _item_id(self, block: Block) -> str:
        return item_id(_ITEMS[self._type(block)][0], self._id, block.index)

    def _item(self, block: Block, text: str | None) -> dict[str, Any]:
        """With no text, the item as it opens."""
        kind = self._type(block)
        status = "in_progress" if text is None else "incomplete" if block.cut else "completed"
        item: dict[str, Any] = {"id": self._item_id(block), "type": kind, "status": status}
        if block.kind == "call":
            key = "arguments" if kind == "function_call" else "input"
            return item | {"call_id": block.call_id, "name": block.name, key: text or ""}
        item["content"] = [] if text is None else [self._part(block, text, self._logprobs)]
        return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}

    def _part(self, block: Block, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _within(self, block: Block, kind: str, **fields: Any) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _usage(self, choice: Choice) -> dict[str, Any]:
        cached = {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": cached,
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens(choice)},
            "total_tokens": len(choice.prompt) + len(choice.tokens),
        }


def _custom_input(block: Block) -> str:
    text = (block.arguments() or {}).get(CUSTOM_INPUT, "" if block.cut else None)
    if not isinstance(text, str):
        raise CallError(f"the model called {shown(block.name)} without its input", 500)
    return text
