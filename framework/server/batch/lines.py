"""From one line of the input to its record."""

from typing import Any, Literal

from msgspec import Struct

from framework.frontend.errors import CallError, RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert, decode_json
from framework.server.batch.files import Line
from framework.server.openai.chat import ChatCompletions
from framework.server.openai.completions import Completions
from framework.server.openai.embeddings import Embeddings
from framework.server.scoring.classify import Classify
from framework.server.scoring.rerank import Rerank
from framework.server.scoring.score import Score
from framework.server.wire import Exchange, error_body

_LABELS = ("id", "custom_id", "metadata")  # copied from a line to its record
_POOLING: dict[str, type[Exchange]] = {
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v1/score": Score,
    "/classify": Classify,
}


class BatchLine(Struct, kw_only=True, forbid_unknown_fields=True):
    """A line of OpenAI's batch input."""

    method: Literal["POST"] = "POST"
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/rerank",
        "/v1/score",
        "/classify",
    ]
    body: dict[str, Any]


class Answerer:
    def __init__(self, frontend: Frontend, sampling: dict[str, Any], max_tokens: int | None):
        self._frontend, self._sampling, self._max_tokens = frontend, sampling, max_tokens

    async def record(self, line: Line) -> dict[str, Any]:
        record: dict[str, Any] = {"index": line.position}
        request: dict[str, Any] = {}
        try:
            request = self._read(line)
            record |= {key: request.pop(key) for key in _LABELS if key in request}
            if "body" in request:
                record |= await self._batch_result(convert(request, BatchLine), line)
            else:
                record |= _plain_result(await self._run(self.exchange(request, line.digest)))
        except CallError as error:
            if error.status == 503:  # no fault of this line, so a rerun should try it again
                raise
            record |= {"response": None} if "body" in request else {}
            record |= {"line": line.number} | error_body(error)
        return record | {"input_hash": line.digest}

    def exchange(self, body: dict[str, Any], name: str, url: str | None = None) -> Exchange:
        """A file may have been written for another model, so `model` only picks an adapter."""
        body = body | {"model": self._frontend.adapters.named_by(body.get("model"))}
        body = {key: value for key, value in body.items() if value is not None}
        if body.get("stream"):
            raise RequestError("stream", "cannot be used in a file")
        if url in _POOLING:
            return _POOLING[url](self._frontend, body, name)
        if url is None and not body.keys() & {"prompt", "messages"}:
            raise RequestError("line", 'needs "prompt", "messages", or "url" and "body"')
        is_chat = url == "/v1/chat/completions" if url else "messages" in body
        wire_format = ChatCompletions if is_chat else Completions
        exchange = wire_format(self._frontend, self._sampling | body, name)
        if url is None or self._max_tokens:  # a batch line keeps its route's default
            for job in exchange.jobs:
                job.default_max_tokens = self._max_tokens
        return exchange

    def _read(self, line: Line) -> dict[str, Any]:
        limits = self._frontend.limits
        if len(line.data) > limits.body_bytes:
            problem = f"is larger than {limits.body_bytes} bytes (server.limits.body_bytes)"
            raise RequestError("line", problem)
        value = decode_json(line.data, limits.json_depth, "line")
        if isinstance(value, dict):
            return value
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {"messages": value}
        return {"prompt": value}

    async def _batch_result(self, request: BatchLine, line: Line) -> dict[str, Any]:
        name = f"{line.position}-{line.digest}"
        body = await self._run(self.exchange(request.body, name, request.url))
        response = {"status_code": 200, "request_id": name, "body": body}
        return {"id": f"batch_req_{name}", "response": response, "error": None}

    async def _run(self, exchange: Exchange) -> Any:
        call = await exchange.submit()
        try:
            return exchange.whole(call, await call.collect())
        finally:
            self._frontend.release(call)


def _plain_result(reply: dict[str, Any]) -> dict[str, Any]:
    first, usage = reply["choices"][0], dict(reply["usage"])
    del usage["prompt_tokens_details"]  # cache hits depend on timing, and results should not
    return {
        "text": first["message"]["content"] if "message" in first else first["text"],
        "finish_reason": first["finish_reason"],
        "choices": reply["choices"],
        "usage": usage,
    }
