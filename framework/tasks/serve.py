"""`task=serve`: bind, start the ranks, answer, and drain on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from typing import TYPE_CHECKING

import uvloop

from framework.config.schema import Config
from framework.errors import ConfigError
from framework.factory.nodes import plan_or_relay
from framework.factory.service import Service
from framework.logs import set_log_style
from framework.planner.plan import Plan
from framework.processes import allow_many_connections
from framework.protocol import EngineLink
from framework.server.ports import is_loopback, listen, url_of

if TYPE_CHECKING:
    from framework.server.state import State
    from framework.server.tracing import Tracing

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02


def run(config: Config) -> None:
    set_log_style(config.server.log_level, config.server.log_format)
    if plan := plan_or_relay(config):
        uvloop.run(serve(config, plan))


async def serve(config: Config, plan: Plan, link: EngineLink | None = None) -> None:
    server = config.server
    allow_many_connections()
    async with contextlib.AsyncExitStack() as cleanup:
        bound = cleanup.enter_context(listen(server.host, server.port, "server.port"))
        bound_for_metrics = None
        if server.metrics_port is not None:
            bound_for_metrics = listen(server.host, server.metrics_port, "server.metrics_port")
            cleanup.enter_context(bound_for_metrics)
        stop = cleanup.enter_context(contextlib.closing(_Signals()))
        service = Service(config, plan, shared=True, link=link)
        listeners = await cleanup.enter_async_context(contextlib.AsyncExitStack())
        cleanup.push_async_callback(service.close)  # first, so that open calls hear why they end
        await service.launch()
        state = _answer(config, plan, bound, bound_for_metrics, listeners)

        running = asyncio.create_task(_run(service, state, url_of(bound)))
        cleanup.callback(running.cancel)
        await asyncio.wait([running, stop.gently], return_when=asyncio.FIRST_COMPLETED)
        state.draining = True
        await _drain(state, [running, stop.at_once])
        if running.done():
            running.result()


def _answer(
    config: Config,
    plan: Plan,
    bound: socket.socket,
    bound_for_metrics: socket.socket | None,
    listeners: contextlib.AsyncExitStack,
) -> "State":
    # Imported only now, while the ranks load.
    from framework.server.app import build_app, build_metrics_app
    from framework.server.guard import Guard
    from framework.server.listener import Listener
    from framework.server.state import State

    state = State(config, plan, Guard(config.server, is_loopback(bound)))
    if endpoint := config.server.otlp_endpoint:
        state.tracing = _tracing(endpoint, plan.served_name)
        listeners.callback(state.tracing.close)  # last, so that it sends the last requests' spans
    listeners.push_async_callback(Listener(build_app(state), bound, config.server).close)
    logger.info("Listening on %s; loading %s", url_of(bound), plan.served_name)
    if bound_for_metrics:
        for_metrics = Listener(build_metrics_app(state), bound_for_metrics, config.server)
        listeners.push_async_callback(for_metrics.close)
        logger.info("Metrics are at %s/metrics", url_of(bound_for_metrics))
    if not is_loopback(bound) and not config.server.api_key:
        logger.warning("Anyone who can reach this port can use it: set server.api_key")
    return state


def _tracing(endpoint: str, model_name: str) -> "Tracing":
    try:
        from framework.server.tracing import Tracing
    except ImportError as error:
        problem = f"needs {error.name}: pip install 'partita[otel]'"
        raise ConfigError(f"server.otlp_endpoint {problem}") from None
    return Tracing(endpoint, model_name)


async def _run(service: Service, state: "State", url: str) -> None:
    """Load, then log the status at intervals. It ends only by raising."""
    began = time.monotonic()
    frontend = await service.start()
    gc.freeze()  # later collections skip the many objects that start-up made
    state.loaded, state.loaded_training = frontend, service.training
    ready = frontend.ready
    logger.info(
        "Ready at %s after %.1f s: context %d tokens, KV pool %d tokens",
        *(url, time.monotonic() - began, ready.max_len, ready.pool_tokens),
    )
    while not service.failure.done():
        await asyncio.wait([service.failure], timeout=state.config.server.status_seconds or None)
        if line := frontend.metrics.status_line():
            logger.info("%s", line)
    raise service.failure.result()


async def _drain(state: "State", interruptions: list[asyncio.Future[None]]) -> None:
    seconds = state.config.server.drain_seconds
    deadline = time.monotonic() + seconds
    if state.open_calls and not any(each.done() for each in interruptions):
        logger.info("Draining %d open requests, for up to %g s", state.open_calls, seconds)
    while state.open_calls and time.monotonic() < deadline:
        if any(each.done() for each in interruptions):
            return
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


class _Signals:
    """SIGTERM stops gently. SIGINT, or a second SIGTERM, stops at once."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.gently: asyncio.Future[None] = self._loop.create_future()
        self.at_once: asyncio.Future[None] = self._loop.create_future()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._on_signal, number)

    def close(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.remove_signal_handler(number)

    def _on_signal(self, number: int) -> None:
        if (self.gently.done() or number == signal.SIGINT) and not self.at_once.done():
            self.at_once.set_result(None)
        if not self.gently.done():
            self.gently.set_result(None)
