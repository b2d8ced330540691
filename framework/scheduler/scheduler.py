"""Which tokens run next. Plain data in and out: no device, no clock, no I/O."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count as counter
from operator import attrgetter

from framework.arithmetic import cdiv, round_up
from framework.cache.manager import CacheManager
from framework.cache.tiered import TieredPool
from framework.planner.plan import CachePlan, SchedulerPlan
from framework.protocol import Output, Stats, Submit
from framework.scheduler.adapters import AdapterSlots
from framework.scheduler.images import TowerBudget
from framework.scheduler.sequence import NO_ROW, Constraint, Sequence
from framework.scheduler.step import Admission, Step, StepResult
from framework.scheduler.waiting import LongestPrefixQueue, WaitingQueue

by_turn = attrgetter("turn")


@dataclass(slots=True)
class ScheduledBatch:
    """A step, with what the host needs to take its results."""

    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)
    # By index in the step, for the sequences that sample a token under a grammar.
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
        self.cache = CacheManager(cache, pool_tokens, plan.max_batch_tokens)
        self.pool = self.cache.pool
        self._tiered = self.pool if isinstance(self.pool, TieredPool) else None
        self._adapters = AdapterSlots(adapter_slots)
        self._tower = TowerBudget(plan.max_image_tokens, plan.whole_images)
        self._weights_version = 0
        self._free_rows = list(reversed(range(plan.max_running)))
        self._arrivals = counter()
        self._unfinished: dict[int, Sequence] = {}  # by request id
        self._constrained = 0  # how many of those have a grammar

        by_prefix = plan.order == "longest_prefix"
        self._waiting = LongestPrefixQueue(self._cached_tokens) if by_prefix else WaitingQueue()
        self._prefilling: dict[int, Sequence] = {}  # by row, oldest first
        self._just_prefilled: list[Sequence] = []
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
        if not request.prompt or sequence.max_positions > self.cache.longest:
            # It could never run, and would hold up everything behind it.
            most = self.cache.longest
            error = f"a request needs a prompt, and must fit the KV pool of {most} tokens"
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

    def promote(self, request_id: int) -> bool:
        """Put a sequence first in the queue, if it waits. Returns whether it is running."""
        sequence = self._unfinished.get(request_id)
        if sequence is not None and sequence.row == NO_ROW:
            self._waiting.promote(sequence)
        return sequence is not None and sequence.row != NO_ROW

    def retract(self) -> None:
        """Send every running sequence back to the queue, to be computed again."""
        for sequence in self._running():
            self._leave(sequence)
        self._release_retired()

    def invalidate(self) -> None:
        """No KV so far may be reused, on either tier. Running sequences go on with their own."""
        self._weights_version += 1
        self.pool.flush()

    def schedule(self) -> ScheduledBatch | None:
        """The next step; None if nothing can run before a step retires or a request arrives."""
        batch = ScheduledBatch()
        step = batch.step
        starved = self._grant_pages()
        at_boundary = self._add_decodes(batch)
        at_boundary += self._add_prefills(batch, admitting=not starved)
        if not step.rows:
            if self._prefilling and not (self._decoding or self._leaving):
                self._preempt()  # the prompts wait for each other's pages
                return self.schedule()
            return None
        self._scheduled_steps += 1
        self._look_ahead(batch, at_boundary)
        step.page_grants = self.cache.take_grants()
        step.stores, step.loads, step.reused_pages = self.pool.take_transfers()
        step.snapshots, step.restores = self.cache.take_copies()
        if self._constrained:
            for index, sequence in enumerate(batch.sequences):
                if sequence.constraint is not None and step.samples[index]:
                    batch.constraints[index] = sequence.constraint
        return batch

    def retire(self, batch: ScheduledBatch, result: StepResult) -> None:
        """Take the results of the oldest step in flight."""
        self._retired_steps += 1
        step, outputs, sampled = batch.step, self._outputs, result.tokens
        for index, sequence in enumerate(batch.sequences):
            tokens = sampled[index]
            if sequence.bare_tokens and len(tokens) == 1:  # nearly always: a token, and no end
                token = tokens[0]
                if token not in sequence.ending_tokens:
                    sequence.bare_tokens -= 1
                    sequence.tokens.append(token)
                    outputs.append(Output(sequence.id, tokens))
                    continue
            if sequence.finish:
                continue  # it ended after this step was scheduled
            extras = result.extras.get(index)
            if output := sequence.absorb(step.starts[index], step.counts[index], tokens, extras):
                outputs.append(output)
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
            host_loaded_tokens=tiered.loaded_blocks * self.cache.page_size if tiered else 0,
        )

    def _running(self) -> list[Sequence]:
        return [*self._decoding.values(), *self._prefilling.values()]

    def _look_ahead(self, batch: ScheduledBatch, at_boundary: list[Sequence]) -> None:
        """A sequence at its boundary leaves, or waits for a page. Speculation overrides this."""
        for sequence in at_boundary:
            if sequence.scheduled == sequence.max_positions:
                self._leave(sequence)
            else:
                self._out_of_room[sequence.row] = sequence

    def _grant_pages(self) -> bool:
        """Give pages to each decode that has filled its last, preempting if too few are left.

        Returns whether one goes without.
        """
        cache, needy = self.cache, self._out_of_room
        if cache.trims:
            for sequence in (*needy.values(), *self._just_prefilled):
                if sequence.row in self._decoding:
                    cache.trim(sequence.table, sequence.computed)
        self._just_prefilled.clear()
        if not needy:
            return False
        # Pages that are on their way back may be enough, so wait for those first.
        while len(needy) * cache.growth > self.pool.available and not self._leaving:
            self._preempt()
        asking = sorted(needy.values(), key=by_turn)
        if self.stages > 1:  # a grant travels with a step, and only these make sure of one
            asking = [sequence for sequence in asking if sequence.knows_next_input]
        served = asking[: self.pool.available // cache.growth] if cache.growth else asking
        self.pool.make_room(len(served) * cache.growth)  # one eviction costs less than many
        for sequence in served:
            del needy[sequence.row]
            if cache.keys_replies:
                sequence.update_keys()
            end = sequence.boundary + cache.page_size
            cache.grow(sequence.table, sequence.boundary, end, len(needy) * cache.growth)
            sequence.boundary = min(end, sequence.max_positions)
        return len(served) < len(asking)

    def _preempt(self) -> None:
        self._preemptions += 1
        self._leave(max(self._running(), key=by_turn))
        self._release_retired()

    def _add_decodes(self, batch: ScheduledBatch) -> list[Sequence]:
        """Returns the sequences that this step takes to their boundary."""
        ready = self._decoding
        if self._out_of_room:
            ready = {row: ready[row] for row in ready if row not in self._out_of_room}
        step = batch.step
        if self.stages > 1:
            share = cdiv(len(self._decoding), self.stages)
            ready = dict([entry for entry in ready.items() if entry[1].knows_next_input][:share])
            step.decoded = [sequence.tokens[-1] for sequence in ready.values()]
        batch.sequences = list(ready.values())
        step.rows = list(ready)
        step.counts = [1] * len(ready)
        step.samples = [True] * len(ready)
        starts, at_boundary = step.starts, []
        for sequence in batch.sequences:
            starts.append(start := sequence.scheduled)
            sequence.scheduled = start = start + 1
            if start == sequence.boundary:
                at_boundary.append(sequence)
        return at_boundary

    def _add_prefills(self, batch: ScheduledBatch, admitting: bool) -> list[Sequence]:
        """Returns the sequences whose prompts this step ends at their boundary."""
        budget = self._plan.max_batch_tokens - sum(batch.step.counts)
        self._tower.used = 0
        resumed, at_boundary = list(reversed(self._prefilling.values())), []
        while budget > 0:
            sequence = resumed.pop() if resumed else self._admit(batch.step) if admitting else None
            if sequence is None:
                break
            count = self._add_chunk(batch, sequence, budget)
            budget, admitting = budget - count, admitting and count > 0
            if sequence.scheduled == sequence.boundary and sequence.row in self._decoding:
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
        # Each decode keeps a page of tokens in reserve, or the newcomer would be preempted at once.
        table, spare = sequence.table, len(self._decoding) * self.cache.growth
        table.row = self._free_rows[-1]
        cached = self.cache.claim(table, len(sequence.tokens), sequence.reusable_positions(), spare)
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
        self._prefilling[sequence.row] = sequence
        return sequence

    def _update_keys(self, waiting: Sequence) -> None:
        if self.cache.plan.reuse_prefixes:
            table = waiting.table
            if table.namespace.weights != self._weights_version:
                table.namespace = table.namespace._replace(weights=self._weights_version)
            waiting.update_keys()

    def _cached_tokens(self, waiting: Sequence) -> int:
        self._update_keys(waiting)
        return self.cache.reach(waiting.table, waiting.reusable_positions())

    def _add_chunk(self, batch: ScheduledBatch, sequence: Sequence, budget: int) -> int:
        start = sequence.scheduled
        end = min(len(sequence.tokens), start + budget)
        images = sequence.request.images
        if images and (end := self._tower.chunk_end(images, start, end)) == start:
            return 0
        end = sequence.scheduled = self.cache.schedule_chunk(sequence.table, start, end)
        if end == start:
            return 0
        if images:
            self._tower.charge(images, start, end)
        caught_up = end == len(sequence.tokens)
        batch.sequences.append(sequence)
        batch.step.rows.append(sequence.row)
        batch.step.starts.append(start)
        batch.step.counts.append(end - start)
        batch.step.samples.append(caught_up and sequence.draws)
        self._computed_prompt_tokens += max(min(end, len(sequence.request.prompt)) - start, 0)
        if caught_up:
            self._decoding[sequence.row] = self._prefilling.pop(sequence.row)
            self._just_prefilled.append(sequence)
            sequence.boundary = min(round_up(end, self.cache.page_size), sequence.max_positions)
        return end - start

    def _close(self, sequence: Sequence) -> None:
        """Forget a sequence whose last output has been made."""
        del self._unfinished[sequence.id]
        self._constrained -= sequence.constraint is not None
        if sequence.row == NO_ROW:
            self._waiting.remove(sequence)
        elif sequence.row in self._prefilling or sequence.row in self._decoding:
            self._leave(sequence)

    def _leave(self, sequence: Sequence) -> None:
        self._prefilling.pop(sequence.row, None)
        self._decoding.pop(sequence.row, None)
        self._out_of_room.pop(sequence.row, None)
        self._leaving.append((self._scheduled_steps, sequence))

    def _release_retired(self) -> None:
        """The one way back for rows and pages: after a finish, abort, error or preemption."""
        while self._leaving and self._leaving[0][0] <= self._retired_steps:
            _, sequence = self._leaving.popleft()
            if self.cache.plan.reuse_prefixes:
                sequence.update_keys()
            written = min(sequence.scheduled, len(sequence.tokens))
            self.cache.release(sequence.table, 0 if sequence.finish == "error" else written)
            self._free_rows.append(sequence.row)
            self._adapters.give_back(sequence.request.adapter)
            sequence.row = NO_ROW
            if not sequence.finish:
                self._waiting.push(sequence)
        if self.idle:
            self.pool.check_idle()
            assert not self._adapters.in_use
