"""The table of routes. No middleware wraps `send`, which runs for every event of every stream."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from framework.frontend.errors import CallError, shown
from framework.frontend.frontend import Frontend
from framework.server import adapters, control, experts, info, tokens, training
from framework.server.access_log import log_request
from framework.server.anthropic import errors as anthropic_errors
from framework.server.anthropic.messages import Messages, count_tokens
from framework.server.connection import Connection
from framework.server.delivery import deliver
from framework.server.openai.chat import ChatCompletions
from framework.server.openai.completions import Completions
from framework.server.openai.embeddings import Embeddings
from framework.server.openai.responses import stored
from framework.server.openai.responses.reply import Responses
from framework.server.scoring.classify import Classify
from framework.server.scoring.rerank import Rerank
from framework.server.scoring.score import Score
from framework.server.sglang.encode import Encode
from framework.server.sglang.generate import Generate
from framework.server.state import Handler, State
from framework.server.wire import Exchange, encode

logger = logging.getLogger(__name__)

Reader = Callable[[Frontend, Any, str], Exchange]
Access = Literal["open", "user", "admin"]
GET, POST = ("GET", "HEAD"), ("POST",)
_POLLED = ("/live", "/health", "/metrics")  # they would drown the log and the traces
_UNKNOWN = "unknown"


def _runs(wire_format: type[Exchange]) -> Handler:
    return _delivers(lambda state: wire_format, always_in_thread=False)


def _pools(wire_format: type[Exchange]) -> Handler:
    """Formats that embed or score tokenise as they read the body, so they need a thread."""
    return _delivers(lambda state: wire_format, always_in_thread=True)


def _delivers(reader: Callable[[State], Reader], always_in_thread: bool) -> Handler:
    async def handle(state: State, connection: Connection) -> None:
        with state.accepting().arrivals.track() as arrival:
            body = await connection.json()
            frontend = state.accepting()  # a drain does not wait for half-sent requests
            read = partial(reader(state), frontend, body, connection.request_id)
            state.open_calls += 1
            try:
                in_thread = always_in_thread or connection.is_large
                exchange = await asyncio.to_thread(read) if in_thread else read()
                exchange.arrival = arrival
                await deliver(exchange, connection)
            finally:
                state.open_calls -= 1

    return handle


# An agent's history is translated item by item. A thread does that, so that streams go on.
_responses = _delivers(
    lambda state: partial(Responses, store=state.responses), always_in_thread=True
)
_messages = _delivers(lambda state: Messages, always_in_thread=True)


async def _openapi(state: State, connection: Connection) -> None:
    await connection.reply_bytes(await asyncio.to_thread(_document), b"application/json")


@cache
def _document() -> bytes:
    from framework.server.openapi.document import build_document  # few servers are asked for it

    return encode(build_document([route[:3] for route in ROUTES]))


async def _not_found(state: State, connection: Connection) -> None:
    raise CallError(f"there is no route {shown(connection.scope['path'])}", 404)


# Matched in order, so the busy ones come first.
ROUTES: list[tuple[str, tuple[str, ...], Access, Handler]] = [
    ("/v1/completions", POST, "user", _runs(Completions)),
    ("/v1/chat/completions", POST, "user", _runs(ChatCompletions)),
    ("/v1/responses", POST, "user", _responses),
    ("/v1/messages", POST, "user", _messages),
    ("/generate", (*POST, "PUT"), "user", _runs(Generate)),
    ("/v1/embeddings", POST, "user", _pools(Embeddings)),
    ("/encode", (*POST, "PUT"), "user", _pools(Encode)),
    ("/v1/rerank", POST, "user", _pools(Rerank)),
    ("/v2/rerank", POST, "user", _pools(Rerank)),
    ("/rerank", POST, "user", _pools(Rerank)),
    ("/v1/score", POST, "user", _pools(Score)),
    ("/score", POST, "user", _pools(Score)),
    ("/classify", POST, "user", _pools(Classify)),
    ("/live", GET, "open", info.live),
    ("/health", GET, "open", info.health),
    ("/health_generate", GET, "user", info.health_generate),
    ("/metrics", GET, "user", info.metrics),
    ("/version", GET, "user", info.version),
    ("/openapi.json", GET, "user", _openapi),
    ("/v1/models", GET, "user", info.models),
    ("/v1/models/{name:path}", GET, "user", info.model),
    ("/v1/responses/{id}", (*GET, "DELETE"), "user", stored.retrieve_or_delete),
    ("/v1/messages/count_tokens", POST, "user", count_tokens),
    ("/get_model_info", GET, "user", info.model_info),
    ("/model_info", GET, "user", info.model_info),
    ("/get_server_info", GET, "user", info.server_info),
    ("/server_info", GET, "user", info.server_info),
    ("/tokenize", POST, "user", tokens.tokenize),
    ("/detokenize", POST, "user", tokens.detokenize),
    ("/abort_request", POST, "user", control.abort_request),
    ("/flush_cache", (*POST, "GET"), "admin", control.flush_cache),
    ("/pause_generation", POST, "admin", control.pause_generation),
    ("/continue_generation", POST, "admin", control.continue_generation),
    ("/start_profile", (*POST, "GET"), "admin", control.start_profile),
    ("/stop_profile", (*POST, "GET"), "admin", control.stop_profile),
    ("/expert_counts", GET, "admin", experts.counts),
    ("/rebalance_experts", POST, "admin", experts.rebalance),
    ("/load_lora_adapter", POST, "admin", adapters.load),
    ("/unload_lora_adapter", POST, "admin", adapters.unload),
    ("/begin_weight_update", POST, "admin", training.begin),
    ("/end_weight_update", POST, "admin", training.end),
    ("/update_weights_from_disk", POST, "admin", training.from_disk),
    ("/update_weights_from_tensor", POST, "admin", training.from_tensor),
    ("/update_weights_from_distributed", POST, "admin", training.from_distributed),
    ("/init_weights_update_group", POST, "admin", training.join),
    ("/destroy_weights_update_group", POST, "admin", training.leave),
    ("/release_memory_occupation", POST, "admin", training.sleep),
    ("/resume_memory_occupation", POST, "admin", training.wake),
]


@dataclass
class Endpoint:
    state: State
    route: str
    methods: tuple[str, ...]  # empty for any
    access: Access
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self.state
        connection = Connection(scope, receive, send, state.config.server.limits)
        if scope["path"].startswith("/v1/messages"):
            connection.error_body = anthropic_errors.error_body
            connection.id_headers.append(b"request-id")
        try:
            await self._answer(connection)
        finally:
            self._record(connection)

    async def _answer(self, connection: Connection) -> None:
        state = self.state
        try:
            self._check(connection)
            return await self.handler(state, connection)
        except CallError as error:
            failure = error
            if error.status == 500:
                logger.error("Request %s failed: %s", connection.request_id, error)
        except Exception:
            logger.exception("Request %s failed", connection.request_id)
            failure = CallError(f"internal error; the log has request {connection.request_id}", 500)
        if state.loaded:
            state.loaded.metrics.refused[failure.status] += 1
        await connection.reply_error(failure)

    def _record(self, connection: Connection) -> None:
        state, failed = self.state, connection.status >= 400
        wanted = state.config.server.access_log or "errors"
        if wanted == "all" or (wanted == "errors" and failed):
            polled = self.route in _POLLED and connection.status in (200, 503)
            log_request(connection, self.route, logging.DEBUG if polled else logging.INFO)
        if state.tracing and self.route not in _POLLED:
            state.tracing.record(connection, self.route)

    def _check(self, connection: Connection) -> None:
        guard, headers = self.state.guard, connection.headers
        guard.check_origin(headers)
        if self.access != "open":
            guard.check_user(headers)
        if self.access == "admin":
            guard.check_admin(headers)
        if self.methods and connection.scope["method"] not in self.methods:
            raise CallError(f"use {self.methods[0]} on this route", 405)


def build_app(state: State) -> ASGIApp:
    routes = [Route(route[0], Endpoint(state, *route)) for route in ROUTES]
    unknown = Endpoint(state, _UNKNOWN, (), "user", _not_found)
    router = Router(routes, redirect_slashes=False, default=unknown)
    if not (origins := state.config.server.allowed_origins):
        return router
    return CORSMiddleware(
        router,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "retry-after"],
    )


def build_metrics_app(state: State) -> ASGIApp:
    """For `server.metrics_port`, which a scraper reads without a key."""
    routes = [Route("/metrics", Endpoint(state, "/metrics", GET, "open", info.metrics))]
    unknown = Endpoint(state, _UNKNOWN, (), "open", _not_found)
    return Router(routes, redirect_slashes=False, default=unknown)
