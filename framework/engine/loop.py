"""The step loop of a lead rank."""

import time
from collections import deque
from typing import Protocol

from framework.control import ApplyWeights, FlushCache, Pause, Resume, Retract, Sleep
from framework.engine.grammar import GrammarCompiler
from framework.engine.mask_threads import MaskThreads
from framework.engine.pacing import Pacer
from framework.protocol import Abort, Command, Control, Event, Output, Progress, Reply, Submit
from framework.scheduler.scheduler import ScheduledBatch, Scheduler
from framework.scheduler.sequence import Constraint
from framework.scheduler.step import Executor, PendingResult

GRAMMAR_POLL_SECONDS = 0.002


class Channel(Protocol):
    """The way to the frontend."""

    def receive(self, timeout: float) -> list[Command]:
        """Commands that have arrived, waiting up to `timeout` seconds for the first."""

    def send(self, event: Event) -> None: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        channel: Channel,
        grammars: GrammarCompiler | None = None,
        *,
        steps_in_flight: int = 2,
        heartbeat_seconds: float = 1.0,
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._channel = channel
        self._grammars = grammars
        self._steps_in_flight = steps_in_flight
        self._heartbeat_seconds = heartbeat_seconds
        self._in_flight: deque[tuple[ScheduledBatch, PendingResult]] = deque()
        self._pacer = Pacer()
        self._mask_threads = MaskThreads()
        self._paused = False
        self._unscheduled_ends: list[Output] = []  # of requests that the scheduler never saw
        self._heartbeat_due = 0.0
        self._started: list[tuple[int, float]] = []  # not reported yet: an id, and when
        self._deadlines: deque[tuple[float, int, float]] = deque()  # when, an id, and its bound

    @property
    def idle(self) -> bool:
        """Whether every request has ended and given back its pages."""
        return self._scheduler.idle and not self._compiling

    def turn(self) -> None:
        """Take commands, launch the next step, and retire the one before it."""
        news = self._receive()
        batch = None if self._paused else self._scheduler.schedule()
        if batch is not None:
            self._launch(batch)
            self._retire(keep=self._steps_in_flight - 1)
            if self._in_flight and self._scheduler.stages == 1:
                self._pacer.pause()
            return
        if self._in_flight:
            self._retire(keep=len(self._in_flight) - 1)
        elif news or time.monotonic() >= self._heartbeat_due:
            self._report_idle()
        self._pacer.forget()

    def _report_idle(self) -> None:
        self._report()

    def _launch(self, batch: ScheduledBatch) -> None:
        for admission in batch.step.admissions:
            self._started.append((admission.request.id, time.monotonic()))
        self._executor.forward(batch.step)
        if not batch.constraints:
            self._in_flight.append((batch, self._executor.sample({})))
            return
        # A mask needs the token before it, so earlier steps are awaited while this forward pass
        # runs. There is no wait for a reply's first mask, nor in a pipeline, where that token came
        # back before the step was scheduled.
        waits = self._scheduler.stages == 1 and any(
            ahead.constraints for ahead, _ in self._in_flight
        )
        while waits and self._in_flight:
            self._take_result()
        self._in_flight.append((batch, self._executor.sample(self._masks(batch))))
        if waits:  # only now, since the device may be waiting for the sampler
            self._report()

    def _masks(self, batch: ScheduledBatch) -> dict[int, bytes]:
        masks = {index: constraint.mask for index, constraint in batch.constraints.items()}
        step = batch.step
        if drafting := [
            index for index in masks if index < step.decodes and step.counts[index] > 1
        ]:
            drafts = self._executor.drafts()
            paths = [(batch.constraints[index], drafts[index]) for index in drafting]
            self._mask_threads.prepare(paths)
            for index, (constraint, tokens) in zip(drafting, paths, strict=True):
                masks[index] = b"".join(constraint.masks_along(tokens))
        return masks

    def _retire(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            self._take_result()
            self._report()

    def _take_result(self) -> None:
        batch, pending = self._in_flight.popleft()
        result = self._pacer.wait_for(pending)
        if batch.constraints and self._grammars:
            self._grammars.costs.next_step()
            taken = [(each, result.tokens[index]) for index, each in batch.constraints.items()]
            self._mask_threads.prepare(taken)
        self._scheduler.retire(batch, result)

    def _report(self) -> None:
        outputs = self._scheduler.take_outputs()
        outputs += self._unscheduled_ends
        self._unscheduled_ends.clear()
        now = time.monotonic()
        started: tuple[tuple[int, float], ...] = ()
        if self._started:
            started = tuple((request_id, now - then) for request_id, then in self._started)
            self._started.clear()
        self._channel.send(Progress(outputs, self._scheduler.stats(), started))
        self._heartbeat_due = now + self._heartbeat_seconds

    @property
    def _compiling(self) -> bool:
        return self._grammars is not None and self._grammars.busy

    def _receive_timeout(self) -> float:
        if not self._paused and not self._scheduler.idle:
            return 0.0
        if self._compiling:
            return GRAMMAR_POLL_SECONDS
        return max(self._heartbeat_due - time.monotonic(), 0.0)

    def _receive(self) -> bool:
        """Take commands and compiled grammars, waiting if nothing can run. True if any came."""
        commands = self._channel.receive(self._receive_timeout())
        for command in commands:
            if isinstance(command, Submit):
                self._submit(command)
            elif isinstance(command, Abort):
                self._abort(command.ids)
            else:
                self._control(command)
        compiled = self._grammars.collect() if self._grammars else []
        for request, outcome in compiled:
            if isinstance(outcome, str):
                self._unscheduled_ends.append(Output(request.id, [], "error", outcome, 0))
            else:
                self._enqueue(request, outcome)
        if self._deadlines:
            self._promote_overdue()
        return bool(commands or compiled)

    def _promote_overdue(self) -> None:
        now = time.monotonic()
        while self._deadlines and self._deadlines[0][0] < now:
            _, request_id, seconds = self._deadlines.popleft()
            if self._scheduler.promote(request_id):  # it runs, but may yet be preempted
                self._deadlines.append((now + seconds, request_id, seconds))

    def _submit(self, request: Submit) -> None:
        if request.grammar is None:
            self._enqueue(request, None)
        elif self._grammars is not None:
            self._grammars.start(request, request.grammar)
        else:
            error = "this engine was built without a grammar compiler"
            self._unscheduled_ends.append(Output(request.id, [], "error", error, 0))

    def _enqueue(self, request: Submit, constraint: Constraint | None) -> None:
        hashes = None
        if request.embeddings is not None and self._scheduler.cache.plan.reuse_prefixes:
            hashes = self._executor.hash_embeddings(request.embeddings)
        self._scheduler.add(request, hashes, constraint)
        if seconds := request.max_wait_seconds:
            self._deadlines.append((time.monotonic() + seconds, request.id, seconds))

    def _abort(self, ids: list[int]) -> None:
        for request_id in ids:
            if self._grammars is not None and self._grammars.cancel(request_id):
                self._unscheduled_ends.append(Output(request_id, [], "abort", None, 0))
            else:
                self._scheduler.abort(request_id)

    def _control(self, command: Control) -> None:
        """Run an operation between steps, and answer it."""
        self._retire(keep=0)
        match command.operation:
            case FlushCache() if not self.idle:
                refusal = "requests are running or queued; flush the cache when they have ended"
                return self._channel.send(Reply(command.id, refusal))
            case FlushCache():
                self._scheduler.pool.flush()
            case Pause():
                self._paused = True
            case Resume():
                self._paused = False
            case Retract():
                self._scheduler.retract()
            case ApplyWeights():
                self._scheduler.invalidate()
            case Sleep(memory) if "kv_cache" in memory:
                self._scheduler.retract()
                self._scheduler.invalidate()
        reply = self._operate(command)
        self._report()  # whoever reads the reply already has the figures that go with it
        self._channel.send(reply)

    def _operate(self, command: Control) -> Reply:
        return self._executor.control(command)
