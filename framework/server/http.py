"""uvicorn's HTTP protocol, with bounds on what a client may send before any route runs.

httptools skips the body of a request that offers an upgrade, as Java's HttpClient does by default.
Such a request is parsed a second time, without the offer.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from framework.config.server import HEADER_BYTES, READ_SECONDS, Limits
from framework.frontend.errors import CallError
from framework.server.access_log import log_unrouted
from framework.server.wire import encode, error_body

_LINGER_SECONDS = 5  # closing on unread bytes would reset the connection, and lose the reply


class _Parser(httptools.HttpRequestParser):
    replay = b""  # the head of a request without its offer, then all that came after it

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own parser

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self.replay:  # CONNECT
                raise
            self.replay += data[upgrade.args[0] :]


class BoundedProtocol(HttpToolsProtocol):
    limits = Limits()
    logs_errors = True

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.parser: _Parser = _Parser(self)
        self._framing_bytes = 0  # since the last byte of a body: headers, and trailers too
        self._in_head = self._refused = False
        self._deadline: asyncio.TimerHandle | None = None
        # uvicorn starts this timer only after a first reply.
        idle = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        self.timeout_keep_alive_task = idle

    def connection_lost(self, error: Exception | None) -> None:
        self._clear_deadline()
        super().connection_lost(error)

    def data_received(self, data: Any) -> None:  # bytes; uvicorn 0.59 also declares memoryview
        most = self.limits.header_bytes or HEADER_BYTES
        while data and not self._refused and not self.transport.is_closing():
            room = most - self._framing_bytes
            piece, data = data[:room], data[room:]
            self._framing_bytes += len(piece)
            super().data_received(piece)
            if self.parser is not None and self.parser.replay:
                data, self.parser = self.parser.replay + data, _Parser(self)
            if self._framing_bytes >= most:
                limit = f"{most} bytes (server.limits.header_bytes)"
                self._refuse(CallError(f"the headers are larger than {limit}", 431))
        self._set_deadline()

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head, self._framing_bytes = False, 0
        self._clear_deadline()
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            self.parser.replay = self._head_without_upgrade()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.replay:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._in_head:  # the next request began before this reply ended
            self._set_deadline()

    def shutdown(self) -> None:
        if self._in_route and self.cycle.more_body:  # half-sent, so there is no reply to wait for
            self.transport.close()
        else:
            super().shutdown()

    @property
    def _in_route(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _read_seconds(self) -> float:
        return self.limits.read_seconds or READ_SECONDS

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        fields = (b"%s:%s" % field for field in self.headers if field[0] != b"upgrade")
        return b"\r\n".join([start, *fields, b"", b""])

    def _time_out(self) -> None:
        if self._in_head:
            limit = f"{self._read_seconds:g} s (server.limits.read_seconds)"
            self._refuse(CallError(f"the headers did not arrive within {limit}", 408))
        else:
            self.transport.close()

    def _refuse(self, error: CallError) -> None:
        self._refused = True
        self._clear_deadline()
        if self.logs_errors:
            log_unrouted(self.client, error)
        if self._in_route or self.transport.is_closing():  # another reply may be on its way
            return self.transport.close()
        body = encode(error_body(error))
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.write_eof()
        self._deadline = self.loop.call_later(_LINGER_SECONDS, self.transport.close)

    def _set_deadline(self) -> None:
        if self._deadline is None and not self._in_route:  # a route times the body itself
            self._deadline = self.loop.call_later(self._read_seconds, self._time_out)

    def _clear_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
