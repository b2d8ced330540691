"""Which tokens run next. Plain data in and out: no device, no clock, no I/O."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count as counter
from operator import attrgetter

from framework.cache.tiered import TieredPool, build_pool
from framework.planner.plan import CachePlan, SchedulerPlan
from framework.protocol import Output, Stats, Submit
from framework.scheduler.adapters import AdapterSlots
from framework.scheduler.sequence import NO_ROW, Constraint, Sequence
from framework.scheduler.step import Admission, Step, StepResult
from framework.scheduler.waiting import LongestPrefixQueue, WaitingQueue

by_turn = attrgetter("turn")


@dataclass(slots=True)
class Batch:
    """A step, with what the host needs to take its results."""

    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)
    # By index in the step, for the sequences that draw a token under a grammar.
    constraints: dict[int, Constraint] = field(default_factory=dict)


class Scheduler:
    """A sequence waits, prefills, decodes, and leaves; if preempted, it then waits again.

    A leaving sequence keeps its row and pages until the steps in flight have retired.
    Every batch from `schedule` must be run and given to `retire`, in order.

    With several pipeline `stages`, a decode waits until its token has come back from the last.
    The decodes are then spread over that many steps, so that each stage has one to work on.
    """

    def __init__(
        self,
        plan: SchedulerPlan,
        cache: CachePlan,
        pool_tokens: int,
        stages: int = 1,
        adapter_slots: int = 0,
    ) -> None:
        self._plan, self.stages = plan, stages
        self.pool = build_pool(cache, pool_tokens)
        self._tiered = self.pool if isinstance(self.pool, TieredPool) else None
        self._adapters = AdapterSlots(adapter_slots)
        self._weights = 0  # how often they have changed
        self._free_rows = list(reversed(range(plan.max_running)))
        self._arrivals = counter()
        self._unfinished: dict[int, Sequence] = {}  # by request id
        self._constrained = 0  # how many of those have a grammar

        by_prefix = plan.order == "longest_prefix"
        self._waiting = LongestPrefixQueue(self._cached_tokens) if by_prefix else WaitingQueue()
        # Only a chunk that uses up the budget leaves a prompt unfinished, so there is one at most.
        self._prefilling: Sequence | None = None
        self._decoding: dict[int, Sequence] = {}  # by row
        self._out_of_room: dict[int, Sequence] = {}  # those of them that need another page
        self._leaving: deque[tuple[int, Sequence]] = deque()  # with the step to wait for

        self._outputs: list[Output] = []
        self._scheduled_steps = self._retired_steps = 0
        self._computed_prompt_tokens = self._cached_prompt_tokens = self._preemptions = 0

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self._leaving

    def add(
        self,
        request: Submit,
        embedding_hashes: list[int] | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        sequence = Sequence(request, next(self._arrivals), embedding_hashes, constraint)
        capacity = self.pool.total * self.pool.page_size
        if not request.prompt or sequence.max_positions > capacity:
            # It could never run, and would hold up everything behind it.
            error = f"a request needs a prompt, and must fit the KV pool of {capacity} tokens"
            self._outputs.append(sequence.end("error", error))
            return
        self._unfinished[sequence.id] = sequence
        self._constrained += constraint is not None
        self._waiting.push(sequence)

    def abort(self, request_id: int) -> None:
        if (sequence := self._unfinished.get(request_id)) is not None:
            self._outputs.append(sequence.end("abort"))
            self._close(sequence)
            self._release_retired()

    def retract(self) -> None:
        """Send every running sequence back to the queue, to be computed again."""
        for sequence in self._running():
            self._leave(sequence)
        self._release_retired()

    def invalidate(self) -> None:
        """No KV so far may be reused, on either tier. Running sequences go on with their own."""
        self._weights += 1
        self.pool.flush()

    def schedule(self) -> Batch | None:
        """The next step; None if nothing can run before a step retires or a request arrives."""
        batch = Batch()
        step = batch.step
        starved = self._grant_pages(step)
        at_boundary = self._add_decodes(batch)
        budget = self._plan.max_batch_tokens - sum(step.counts)
        while budget > 0:
            sequence = self._prefilling or (None if starved else self._admit(step))
            if sequence is None:
                break
            budget -= self._add_chunk(batch, sequence, budget)
            if sequence.scheduled == sequence.boundary and self._prefilling is None:
                at_boundary.append(sequence)
        if not step.rows:
            return None

        self._scheduled_steps += 1
        self._look_ahead(batch, at_boundary)
        if self._tiered:
            step.stores, step.loads, step.reused_pages = self._tiered.take_copies()
        if self._constrained:
            for index, sequence in enumerate(batch.sequences):
                if sequence.constraint is not None and step.samples[index]:
                    batch.constraints[index] = sequence.constraint
        return batch

    def retire(self, batch: Batch, result: StepResult) -> None:
        """Take the results of the oldest step in flight."""
        self._retired_steps += 1
        step, emit = batch.step, self._outputs.append
        for index, sequence in enumerate(batch.sequences):
            tokens = result.tokens[index]
            if sequence.bare and len(tokens) == 1:  # nearly always: one more token, and no end
                known, token = sequence.tokens, tokens[0]
                if token not in sequence.ending_tokens and len(known) + 1 < sequence.max_len:
                    known.append(token)
                    emit(Output(sequence.id, tokens))
                    continue
            if sequence.finish:
                continue  # it ended after this step was scheduled
            extras = result.extras.get(index)
            if output := sequence.absorb(step.starts[index], step.counts[index], tokens, extras):
                emit(output)
            if sequence.finish:
                self._close(sequence)
        self._release_retired()

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> Stats:
        tiered = self._tiered
        return Stats(
            running=self._plan.max_running - len(self._free_rows),
            queued=len(self._waiting),
            held_pages=self.pool.total - self.pool.available,
            cached_pages=self.pool.cached,
            total_pages=self.pool.total,
            steps=self._retired_steps,
            computed_prompt_tokens=self._computed_prompt_tokens,
            cached_prompt_tokens=self._cached_prompt_tokens,
            preemptions=self._preemptions,
            host_cached_pages=len(tiered.host) if tiered else 0,
            host_total_pages=tiered.host.total if tiered else 0,
            host_loaded_tokens=tiered.loaded_pages * tiered.page_size if tiered else 0,
        )

    def _running(self) -> list[Sequence]:
        return [*self._decoding.values(), *filter(None, [self._prefilling])]

    def _look_ahead(self, batch: Batch, at_boundary: list[Sequence]) -> None:
        for sequence in at_boundary:
            if sequence.scheduled == sequence.max_positions:
                self._leave(sequence)
            else:
                self._out_of_room[sequence.row] = sequence

    def _grant_pages(self, step: Step) -> bool:
        """Give a page to each decode that has filled its last, preempting if none is left.

        Returns whether one goes without.
        """
        needy = self._out_of_room
        # Pages that are on their way back may be enough, so wait for those first.
        while len(needy) > self.pool.available and not self._leaving:
            self._preemptions += 1
            self._leave(max(self._running(), key=by_turn))
            self._release_retired()
        asking, available = sorted(needy.values(), key=by_turn), self.pool.available
        if self.stages > 1:  # a grant travels with a step, and only these make sure of one
            asking = [sequence for sequence in asking if sequence.knows_next_input]
        for sequence in asking[:available]:
            del needy[sequence.row]
            self.pool.grow(sequence.table)
            self._record_grant(step, sequence, len(sequence.table.pages) - 1)
        return len(asking) > available

    def _add_decodes(self, batch: Batch) -> list[Sequence]:
        """Returns the sequences that this step takes to their boundary."""
        ready = self._decoding
        if self._out_of_room:
            ready = {row: ready[row] for row in ready if row not in self._out_of_room}
        step = batch.step
        if self.stages > 1:
            share = -(-len(self._decoding) // self.stages)
            ready = dict([entry for entry in ready.items() if entry[1].knows_next_input][:share])
            step.decoded = [sequence.tokens[-1] for sequence in ready.values()]
        batch.sequences = list(ready.values())
        step.rows = list(ready)
        step.starts = [sequence.scheduled for sequence in batch.sequences]
        step.counts = [1] * len(ready)
        step.samples = [True] * len(ready)
        at_boundary = []
        for sequence in batch.sequences:
            sequence.scheduled += 1
            if sequence.scheduled == sequence.boundary:
                at_boundary.append(sequence)
        return at_boundary

    def _admit(self, step: Step) -> Sequence | None:
        """Start the first waiting sequence, if a row and pages for all its tokens are there."""
        if not self._free_rows or not self._waiting:
            return None
        sequence = self._waiting.first()
        if not self._adapters.has_room_for(sequence.request.adapter):
            return None
        self._update_keys(sequence)
        # Each decode keeps a page in reserve, or the newcomer would be preempted at once.
        cached = self.pool.claim(
            sequence.table, len(sequence.tokens), sequence.reusable_positions(), len(self._decoding)
        )
        if cached is None:
            return None
        self._waiting.remove(sequence)
        sequence.row = self._free_rows.pop()
        sequence.scheduled = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self._cached_prompt_tokens += cached
        generated = sequence.tokens[len(sequence.request.prompt) :]
        slot = self._adapters.take(sequence.request.adapter)
        step.admissions.append(Admission(sequence.row, sequence.request, generated, slot))
        self._record_grant(step, sequence, 0)
        return sequence

    def _update_keys(self, waiting: Sequence) -> None:
        if self.pool.reuse_prefixes:
            waiting.table.namespace = waiting.table.namespace._replace(weights=self._weights)
            waiting.update_keys()

    def _cached_tokens(self, waiting: Sequence) -> int:
        self._update_keys(waiting)
        return self.pool.reach(waiting.table, waiting.reusable_positions())

    def _add_chunk(self, batch: Batch, sequence: Sequence, budget: int) -> int:
        start = sequence.scheduled
        end = sequence.scheduled = min(len(sequence.tokens), start + budget)
        caught_up = end == len(sequence.tokens)
        batch.sequences.append(sequence)
        batch.step.rows.append(sequence.row)
        batch.step.starts.append(start)
        batch.step.counts.append(end - start)
        batch.step.samples.append(caught_up and sequence.draws)
        # Shared before they are written, so that requests which arrive together compute them once.
        self.pool.publish(sequence.table, end)
        self._computed_prompt_tokens += max(min(end, len(sequence.request.prompt)) - start, 0)
        self._prefilling = None if caught_up else sequence
        if caught_up:
            self._decoding[sequence.row] = sequence
        return end - start

    def _record_grant(self, step: Step, sequence: Sequence, first: int) -> None:
        pages = sequence.table.pages
        step.page_grants.append((sequence.row, first, pages[first:]))
        sequence.boundary = min(len(pages) * self.pool.page_size, sequence.max_positions)

    def _close(self, sequence: Sequence) -> None:
        """Forget a sequence whose last output has been made."""
        del self._unfinished[sequence.id]
        self._constrained -= sequence.constraint is not None
        if sequence.row == NO_ROW:
            self._waiting.remove(sequence)
        elif sequence is self._prefilling or sequence.row in self._decoding:
            self._leave(sequence)

    def _leave(self, sequence: Sequence) -> None:
        if sequence is self._prefilling:
            self._prefilling = None
        self._decoding.pop(sequence.row, None)
        self._out_of_room.pop(sequence.row, None)
        self._leaving.append((self._scheduled_steps, sequence))

    def _release_retired(self) -> None:
        """The one way back for rows and pages: after a finish, abort, error or preemption."""
        while self._leaving and self._leaving[0][0] <= self._retired_steps:
            _, sequence = self._leaving.popleft()
            if self.pool.reuse_prefixes:
                sequence.update_keys()
            written = min(sequence.scheduled, len(sequence.tokens))
            self.pool.release(sequence.table, 0 if sequence.finish == "error" else written)
            self._free_rows.append(sequence.row)
            self._adapters.give_back(sequence.request.adapter)
            sequence.row = NO_ROW
            if not sequence.finish:
                self._waiting.push(sequence)
        if self.idle:
            self.pool.check_idle()
            assert not self._adapters.in_use
