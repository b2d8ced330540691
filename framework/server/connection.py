"""One HTTP request over raw ASGI: reading its body, and sending a reply or a stream."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from framework.config.server import JSON_ITEMS, READ_SECONDS, Limits
from framework.frontend.call import Call
from framework.frontend.errors import CallError, RequestError
from framework.frontend.json_input import decode_json
from framework.server.wire import Exchange, encode, error_body

_REQUEST_ID = re.compile(rb"[!-~]{1,128}")  # safe in a header and in the log
_INLINE_BYTES = 2**18
_LEAST_PROGRESS = 2**16  # bytes that renew a body's time limit; a trickle does not
_ERROR_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    408: [(b"connection", b"close")],
    503: [(b"retry-after", b"1")],
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_ids = random.Random()


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope, self.send = scope, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"")
        usable = _REQUEST_ID.fullmatch(given)
        self.request_id = given.decode() if usable else f"{_ids.getrandbits(128):032x}"
        self.error_body: Callable[[CallError], Any] = error_body
        self.id_headers = [b"x-request-id"]
        # For the access log and the trace.
        self.arrived = time.monotonic()
        self.status = 0  # of the reply, or of the error that ended its stream
        self.error: CallError | None = None
        self.call: Call | None = None
        self._body_bytes = 0
        self._streaming: Exchange | None = None
        self._receive, self._limits = receive, limits

    @property
    def is_large(self) -> bool:
        """Whether the body is so large that work on it belongs in a thread."""
        return self._body_bytes > _INLINE_BYTES

    async def json(self, own_limit: int | None = None) -> Any:
        """The parsed body. An empty one counts as `{}`."""
        limits = self._limits
        seconds = limits.read_seconds or READ_SECONDS
        try:
            chunks = await self._read(own_limit or limits.body_bytes, seconds)
        except TimeoutError:
            problem = f"stalled for {seconds:g} s (server.limits.read_seconds)"
            raise RequestError("body", problem, 408) from None
        if chunks is None:
            limit = f"{own_limit or limits.body_bytes} bytes"
            key = "" if own_limit else " (server.limits.body_bytes)"
            raise RequestError("body", f"is larger than {limit}{key}", 413)

        def decode() -> Any:
            data, items = b"".join(chunks) or b"{}", limits.json_items or JSON_ITEMS
            return decode_json(data, limits.json_depth, max_items=items)

        return await asyncio.to_thread(decode) if self.is_large else decode()

    async def _read(self, limit: int, seconds: float) -> list[bytes] | None:
        """None if the body is over the limit."""
        chunks, declared = [], int(self.headers.get(b"content-length", 0))
        renews_at = _LEAST_PROGRESS
        async with asyncio.timeout(seconds) as timeout:
            while max(self._body_bytes, declared) <= limit:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise CallError("the client left", 499)
                chunks.append(message["body"])
                self._body_bytes += len(message["body"])
                if not message.get("more_body") and self._body_bytes <= limit:
                    return chunks
                if self._body_bytes >= renews_at:
                    renews_at = self._body_bytes + _LEAST_PROGRESS
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
        return None

    async def closed(self) -> None:
        """Wait until the client has gone or the reply is complete."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def reply(self, value: Any, status: int = 200) -> None:
        await self.reply_bytes(encode(value), b"application/json", status)

    async def reply_text(self, text: str = "") -> None:
        await self.reply_bytes(text.encode(), b"text/plain; charset=utf-8")

    async def reply_bytes(self, body: bytes, kind: bytes, status: int = 200) -> None:
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await self._start(status, headers + _ERROR_HEADERS.get(status, []))
        await self.send({"type": "http.response.body", "body": body})

    async def reply_error(self, error: CallError) -> None:
        self.status, self.error = error.status, error
        if exchange := self._streaming:
            await self.end_stream(exchange.frame(exchange.error_event(error)))
        else:
            await self.reply(self.error_body(error), error.status)

    async def open_stream(self, exchange: Exchange) -> None:
        self._streaming = exchange
        await self._start(200, _STREAM_HEADERS)

    async def end_stream(self, events: bytes) -> None:
        assert self._streaming
        await self.send({"type": "http.response.body", "body": events + self._streaming.stream_end})

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        headers = headers + [(name, self.request_id.encode()) for name in self.id_headers]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
