"""Runs admitted calls on the engine, and hands each step's output to their choices."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec import structs

from framework.config.server import MATCH_SECONDS, Limits
from framework.control import CountExperts, Operation, Pause, PlaceExperts, Resume, Retract
from framework.frontend.adapters import Adapters
from framework.frontend.arrivals import Arrival, Arrivals
from framework.frontend.call import Call
from framework.frontend.choice import Choice
from framework.frontend.errors import CallError, RequestError, Unavailable, shown
from framework.frontend.gate import Gate
from framework.frontend.metrics import Metrics
from framework.frontend.model import ServedModel
from framework.frontend.pacer import Pacer
from framework.frontend.request import Job
from framework.frontend.stops import StopBudget
from framework.protocol import (
    Abort,
    EngineLink,
    ExpertLoad,
    MaskBudget,
    Output,
    Progress,
    Ready,
    Reply,
    Submit,
)

_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps sample 1 of seed 0 apart from sample 0 of seed 1
_GRAMMAR_FAULT = "grammar: "  # how the engine starts the message of a grammar's failure
_POLL_SECONDS = 0.005

T = TypeVar("T")


class Frontend:
    """Every method runs on the same asyncio loop."""

    def __init__(
        self,
        link: EngineLink,
        model: ServedModel,
        ready: Ready,
        limits: Limits,
        max_running: int,
        max_queued: int | None,
        max_wait_seconds: float | None = None,
    ) -> None:
        self.model, self.ready, self.limits = model, ready, limits
        self.gate = Gate(model, ready.max_len, limits, ready.replicas)
        self.metrics = Metrics()
        self.adapters = Adapters(model, self.control, self.uses)
        self.arrivals = Arrivals()
        self.paused = False
        self.weight_version = "default"  # what SGLang calls the weights that it started with
        self.refusal: str | None = None  # why no call is taken for now
        self._held: dict[int, Submit] | None = None  # not sent, while the weights are worked on
        self._halted = False  # the steps are stopped for that work, apart from `paused`
        self._link = link
        self._max_running, self._max_queued = max_running * ready.replicas, max_queued
        self._open: dict[int, Choice[Call]] = {}
        self._max_wait_seconds = max_wait_seconds
        self._admitting = 0  # calls at the gate
        self._ids, self._call_ids = itertools.count(), itertools.count()
        self._seeds = random.Random()
        self._pacer = Pacer()
        self._closed: asyncio.Future[CallError] = asyncio.get_running_loop().create_future()

    @property
    def healthy(self) -> bool:
        return not self._closed.done() and self._link.healthy

    async def submit(self, jobs: Sequence[Job], name: str, arrival: Arrival | None = None) -> Call:
        """Start all of the jobs or none. The caller must `release` the call in the end."""
        if arrival is None:
            with self.arrivals.track() as arrival:
                return await self.submit(jobs, name, arrival)
        arrived = time.monotonic()
        self._check_room(self._admitting)
        self._admitting += 1
        try:
            admitted = await self.gate.admit(jobs)
        finally:
            self._admitting -= 1
            arrival.end()
        self._check_room()  # admission may have waited for a thread
        match_seconds = self.limits.match_seconds or MATCH_SECONDS
        mask_budget = MaskBudget(next(self._call_ids), match_seconds)
        for each in admitted:
            each.submit = structs.replace(
                each.submit,
                adapter=self.adapters.id_for(each.job.params),  # it may have been unloaded since
                mask_budget=mask_budget if each.submit.grammar else None,
                max_wait_seconds=self._max_wait_seconds,
            )
        call = Call(name, admitted, self.model.tokenizer, arrived, StopBudget(match_seconds))
        choices, aborted = iter(call.choices), []
        for each in admitted:
            params, wanted = each.job.params, not arrival.was_aborted(name, each.job.name)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            for sample, choice in enumerate(itertools.islice(choices, params.n)):
                choice.id, choice.weight_version = next(self._ids), self.weight_version
                self._open[choice.id] = choice
                if wanted:
                    self._start(choice, (seed + sample * _SEED_STRIDE) % 2**64)
                else:
                    aborted.append(Output(choice.id, [], "abort"))
        if aborted:
            self.on_progress(Progress(aborted, self.metrics.stats))
        return call

    def release(self, call: Call) -> None:
        """Free whatever the call still holds in the engine."""
        if call.running:
            self.fail(call, CallError("the call was abandoned", 499), "abort")

    def abort(self, name: str | None) -> None:
        """End the calls or prompts of this name, or all for None, with what they have so far."""
        self.arrivals.abort(name)
        self._abort(
            choice
            for choice in self._open.values()
            if name is None or (name and name in (choice.call.name, choice.admitted.job.name))
        )

    def fail(self, call: Call, error: CallError, reason: str = "error") -> None:
        unfinished = [choice for choice in call.choices if self._open.pop(choice.id, None)]
        self._abort(unfinished)
        for choice in unfinished:
            choice.ended_at = time.monotonic()
        self.metrics.finished[reason] += len(unfinished)
        call.running, call.error = 0, call.error or error
        call.wake()

    def fail_all(self, error: CallError) -> None:
        for call in {choice.call for choice in self._open.values()}:
            self.fail(call, CallError(str(error), error.status))

    def uses(self, adapter: int) -> bool:
        return any(choice.admitted.submit.adapter == adapter for choice in self._open.values())

    async def pause(self, mode: str) -> None:
        if mode not in ("abort", "retract", "in_place"):
            raise RequestError("mode", f"must be abort, retract or in_place, not {shown(mode)}")
        if mode == "abort":
            self.abort(None)
        self.paused = True
        await self.control(Pause())
        if mode == "retract":
            await self.control(Retract())

    async def resume(self) -> None:
        self.paused = False
        if not self._halted:
            await self.control(Resume())

    async def halt(self) -> int:
        """Hold new sequences back, wait for the others unless paused, and stop the steps.

        Returns how many are left unfinished in the engine.
        """
        held = self._held = self._held or {}
        while not (self.paused or self._halted) and len(self._open) > len(held):
            await asyncio.sleep(_POLL_SECONDS)
        if not self._halted:
            self._halted = True
            await self.control(Pause())
        return len(self._open) - len(held)

    async def proceed(self) -> None:
        """Undo `halt`."""
        held, self._held, self._halted = self._held or {}, None, False
        for submit in held.values():
            self._link.send(submit)
        if not self.paused and self.healthy:
            await self.control(Resume())

    def set_weight_version(self, version: str) -> None:
        self.weight_version = version
        for choice in self._open.values():
            choice.weight_version = version

    async def control(self, operation: Operation) -> Reply:
        if isinstance(operation, PlaceExperts) and self.refusal:
            raise CallError(self.refusal, 400)
        reply = await self._link.ask(operation)
        if reply.error:
            raise CallError(reply.error, 400 if self._link.healthy else 503)
        return reply

    async def count_experts(self) -> list[ExpertLoad]:
        """One entry for each MoE layer, summed over the replicas."""
        reply = await self.control(CountExperts())
        layers: dict[int, ExpertLoad] = {}
        for load in reply.loads:
            if earlier := layers.get(load.layer):
                counts = [a + b for a, b in zip(earlier.counts, load.counts, strict=True)]
                load = structs.replace(load, counts=counts)
            layers[load.layer] = load
        return [layers[layer] for layer in sorted(layers)]

    async def unless_closed(self, work: Awaitable[T]) -> T:
        """Wait for `work`, but give it up when the frontend closes."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        await asyncio.wait([task, self._closed], return_when=asyncio.FIRST_COMPLETED)
        if task.cancel():
            self._check_open()
        result: T = task.result()
        return result

    def close(self, error: CallError) -> None:
        """Fail the open calls, and refuse all later ones."""
        if not self._closed.done():
            self._closed.set_result(error)
        self.fail_all(error)
        self.gate.close()

    def on_progress(self, progress: Progress) -> None:
        metrics, due = self.metrics, self._pacer.due
        metrics.stats = progress.stats
        now, generated = time.monotonic(), 0
        for sequence, seconds_ago in progress.started:
            self._left_queue(sequence, now - seconds_ago)
        last_tokens_at = []
        for output in progress.outputs:
            generated += len(output.tokens)
            if (choice := self._open.get(output.id)) is None:
                continue
            call = choice.call
            if output.finish == "error":
                self.fail(call, _engine_error(choice, output.error or ""))
                continue
            try:
                if choice.add(output):
                    self._abort([choice])
            except RequestError as error:  # its stops cannot be followed
                self.fail(call, error)
                continue
            if not choice.unread:
                choice.unread = True
                call.unread.append(choice)
            if choice.first_token_at and output.tokens:
                last_tokens_at.append(choice.last_token_at)
                choice.last_token_at = now
                if call.streamed:
                    due.add(call)
            else:
                if choice.tokens and not choice.first_token_at:
                    self._first_token(choice, now)
                if call.streamed:
                    call.wake()
            if choice.finish:
                self._finish(choice, now)
        metrics.generated_tokens += generated
        if last_tokens_at:
            metrics.observe_gaps(now, last_tokens_at)
        self._pacer.release()

    def _left_queue(self, sequence: int, when: float) -> None:
        choice = self._open.get(sequence)
        if choice and not choice.started_at:  # a preempted sequence leaves it again
            choice.started_at = max(when, choice.call.queued_at)
            self.metrics.queue.observe(choice.started_at - choice.call.queued_at)

    def _first_token(self, choice: Choice[Call], now: float) -> None:
        choice.first_token_at = choice.last_token_at = now
        self.metrics.first_token.observe(now - choice.call.arrived)
        if choice.started_at:
            self.metrics.prefill.observe(now - choice.started_at)

    def _start(self, choice: Choice[Call], seed: int) -> None:
        submit = choice.admitted.submit
        sampling = structs.replace(submit.sampling, seed=seed)
        submit = structs.replace(submit, id=choice.id, sampling=sampling)
        if self._held is None:
            self._link.send(submit)
        else:
            self._held[choice.id] = submit
        self.metrics.prompt_tokens += len(submit.prompt)

    def _finish(self, choice: Choice[Call], now: float) -> None:
        call, metrics = choice.call, self.metrics
        del self._open[choice.id]
        call.running -= 1
        if call.streamed or not call.running:
            call.wake()
        metrics.finished[str(choice.finish)] += 1
        choice.ended_at = now
        metrics.duration.observe(now - call.arrived)
        metrics.prompt_length.observe(len(choice.prompt))
        metrics.output_length.observe(len(choice.tokens))
        if choice.first_token_at:
            metrics.decode.observe(now - choice.first_token_at)
        elif choice.started_at and choice.finish != "abort":  # it only scored or pooled its prompt
            metrics.prefill.observe(now - choice.started_at)
        if len(choice.tokens) > 1:
            metrics.per_token.observe((now - choice.first_token_at) / (len(choice.tokens) - 1))

    def _abort(self, choices: Iterable[Choice[Call]]) -> None:
        if ids := [choice.id for choice in choices]:
            self._link.send(Abort(ids))
        held = self._held or {}  # the engine has not heard of these
        if ends := [Output(each, [], "abort") for each in ids if held.pop(each, None)]:
            self.on_progress(Progress(ends, self.metrics.stats))

    def _check_open(self) -> None:
        if self._closed.done():
            raise Unavailable(str(self._closed.result()))

    def _check_room(self, at_gate: int = 0) -> None:
        self._check_open()
        if self.refusal:
            raise Unavailable(self.refusal)
        if self._max_queued is None:
            return
        # The engine's count lags behind a burst, but whatever exceeds the batch must be waiting.
        beyond_batch = len(self._open) + at_gate - self._max_running
        queued = min(self.metrics.stats.queued, len(self._open))
        if beyond_batch >= self._max_queued or queued >= max(self._max_queued, 1):
            raise Unavailable(f"the queue is full (scheduler.max_queued={self._max_queued})")


def _engine_error(choice: Choice[Call], message: str) -> CallError:
    if message.startswith(_GRAMMAR_FAULT):
        problem = f"is not a usable grammar: {message.removeprefix(_GRAMMAR_FAULT)[:500]}"
        return RequestError(choice.admitted.grammar_field, problem)
    return CallError(message, 500)
