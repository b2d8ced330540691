"""A service on a thread of its own, so that it works whether or not its host has an event loop."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import uvloop

from framework.config.compose import compose
from framework.factory.buckets import buckets_of, read_named, specs_of
from framework.factory.service import Service
from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.errors import Unavailable
from framework.frontend.frontend import Frontend
from framework.frontend.progress import progress_bar
from framework.frontend.request import Job
from framework.frontend.training import Training
from framework.logs import configure_logging
from framework.planner.planning import make_plan

T = TypeVar("T")

_PROGRESS_SECONDS = 0.1


class EmbeddedService:
    def __init__(self, overrides: Sequence[str]) -> None:
        configure_logging()
        config = compose(overrides)
        plan = make_plan(config)
        self._service: Service | None = None
        self._closing = threading.RLock()
        self._closed = False
        self._updating = threading.Lock()  # one caller's buckets must not mix with another's
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="partita", daemon=True)
        self._thread.start()

        async def start() -> tuple[Frontend, Training]:
            self._service = Service(config, plan, shared=False)
            return await self._service.start(), self._service.training

        try:
            self.frontend, self.training = self.wait(start())
        except BaseException:
            self.close()
            raise

    def wait(self, work: Coroutine[Any, Any, T], meanwhile: Callable[[], None] = lambda: None) -> T:
        """Run `work` on the service's loop. An interrupt here cancels it there."""
        future = self._schedule(work)
        try:
            while not concurrent.futures.wait([future], _PROGRESS_SECONDS).done:
                meanwhile()
            return future.result()
        finally:
            future.cancel()

    def run(self, jobs: list[Job], name: str, progress: bool | None) -> list[Delta]:
        calls: list[Call] = []
        total = sum(job.params.n for job in jobs)
        with progress_bar(total, progress) as advance_to:
            deltas = self.wait(
                self._collect(jobs, name, calls),
                lambda: advance_to(total - calls[0].running if calls else 0),
            )
            advance_to(total)
        return deltas

    async def run_async(self, jobs: list[Job], name: str) -> list[Delta]:
        return await asyncio.wrap_future(self._schedule(self._collect(jobs, name, [])))

    def abort(self, name: str | None) -> None:
        async def abort() -> None:
            self.frontend.abort(name)

        self.wait(abort())

    def update_weights(self, weights: Any, version: str | None) -> None:
        with self._updating:
            if isinstance(weights, str | os.PathLike):
                self.wait(self.training.from_disk(os.fspath(weights), version))
            elif isinstance(weights, bytes):
                self.wait(self.training.from_bytes(weights, version))
            else:
                self._update_in_buckets(read_named(weights), version)

    def _update_in_buckets(self, named: dict[str, Any], version: str | None) -> None:
        training = self.training
        self.wait(training.check(specs_of(named)))
        try:
            self.wait(training.begin())
            for bucket in buckets_of(named):
                self.wait(training.from_bytes(bucket, version))
        except BaseException:
            self.wait(training.abandon())
            raise
        self.wait(training.end())

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
        ended = asyncio.run_coroutine_threadsafe(self._end(), self._loop)
        if threading.current_thread() is self._thread:  # the garbage collector may call from it
            ended.add_done_callback(lambda _: self._loop.stop())
            return
        ended.result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _schedule(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._closing:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise Unavailable("the engine was closed")

    async def _collect(self, jobs: list[Job], name: str, started: list[Call]) -> list[Delta]:
        if not jobs:
            return []
        call = await self.frontend.submit(jobs, name)
        started.append(call)
        try:
            return await call.collect()
        finally:
            self.frontend.release(call)

    async def _end(self) -> None:
        if self._service:
            await self._service.close()
        # Callers on other threads must get their errors before the loop stops.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
