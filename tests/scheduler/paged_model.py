"""A toy model on a device with real page tables, and an engine around it.

A position's KV is a hash of all the inputs up to it. Every step checks each slot that it would
attend to, so a page that was never written, or was given to someone else, fails the test.
A state is the same hash, of the last position alone.
"""

import zlib
from array import array

from framework.cache.table import NO_PAGE
from framework.control import StartProfile, StopProfile
from framework.engine.loop import Engine
from framework.planner.plan import CacheGroupPlan, CachePlan, SchedulerPlan, SpeculationPlan
from framework.protocol import Control, Output, Progress, Reply, Submit, TokenLogprobs
from framework.scheduler.scheduler import Scheduler
from framework.scheduler.speculative import SpeculativeScheduler
from framework.scheduler.step import NOT_A_TOKEN, PADDING_PAGE, Extras, StepResult

VOCABULARY = 7
ONE_GROUP = (CacheGroupPlan(),)
POISON = 666  # as an input, it turns the logits to NaN


def inputs_of(request):
    if request.embeddings is None:
        return list(request.prompt)
    return [-1 - value for value in array("i", request.embeddings)]


def states_of(inputs, request):
    states, state = [], zlib.crc32(f"{request.cache_salt}{request.adapter or ''}".encode())
    for value in inputs:
        state = zlib.crc32(b"%d," % value, state)
        states.append(state)
    return states


def next_token(inputs, state):
    return NOT_A_TOKEN if POISON in inputs else state % VOCABULARY


def score(state):
    return TokenLogprobs(-float(state), [], [], [])


def pool(request, states):
    return [float(sum(states) if request.pooling == "mean" else states[-1])]


def expected(request):
    """The whole reply, computed with no pages, chunks or cache."""
    inputs, reply = inputs_of(request), Output(request.id, [], "length")
    states = states_of(inputs, request)
    if request.pooling:
        reply.pooled = pool(request, states)
    if request.logprobs and request.logprobs.prompt_from:
        reply.prompt_logprobs = [score(s) for s in states[request.logprobs.prompt_from - 1 : -1]]
    for _ in range(request.max_tokens):
        states = states_of(inputs + reply.tokens, request)
        token = next_token(inputs, states[-1])
        if token == NOT_A_TOKEN:
            reply.finish = "error"
            break
        reply.tokens.append(token)
        if request.logprobs:
            reply.logprobs = [*(reply.logprobs or []), score(states[-1])]
        if token in request.stop_token_ids:
            reply.finish = "stop"
            break
    if request.return_experts:
        reply.experts = [[[state]] for state in states]
    return reply


class Launched:
    def __init__(self, model, step, result):
        self.model, self.step, self.result = model, step, result

    def wait(self):
        self.model.calls.append("wait")
        assert self.model.in_flight.pop(0) is self
        return self.result


class PagedModel:
    def __init__(self, pages, page_size, rows, budget, groups=ONE_GROUP):
        self.groups, self.pages, self.page_size, self.rows, self.budget = (
            groups,
            pages,
            page_size,
            rows,
            budget,
        )
        self.kv, self.host, self.slots = {NO_PAGE: {}}, {}, {}
        self.requests, self.inputs, self.tables, self.computed = {}, {}, {}, {}
        self.steps, self.in_flight, self.calls = [], [], []
        self.profile = None

    def forward(self, step):
        self.calls.append("forward")
        self.steps.append(step)
        assert 0 < sum(step.counts) <= self.budget and min(step.counts) > 0
        assert len(set(step.rows)) == len(step.rows)
        for copies, source, target in [
            (step.stores, self.kv, self.host),
            (step.loads, self.host, self.kv),
            (step.snapshots, self.kv, self.kv),
            (step.restores, self.kv, self.kv),
        ]:
            # The device makes each list's copies at once.
            assert len({to for _, to in copies}) == len(copies)
            assert source is not target or not {a for a, _ in copies} & {b for _, b in copies}
            target.update({to: dict(source[origin]) for origin, to in copies})
        for admission in step.admissions:
            self.slots[admission.slot] = admission.request.adapter
            row = admission.row
            assert 0 <= row < self.rows
            assert not any(row in launched.step.rows for launched in self.in_flight)
            self.requests[row] = admission.request
            self.inputs[row] = inputs_of(admission.request) + admission.generated
            self.tables[row], self.computed[row], self.slots["row", row] = {}, [], admission.slot
        granted = set()
        for row, group, first, pages in step.page_grants:
            assert all(PADDING_PAGE < page <= self.pages or page == NO_PAGE for page in pages)
            for at, page in enumerate(pages, first * self.groups[group].pages):
                assert (row, group, at) not in granted, "one step sets an entry twice"
                granted.add((row, group, at))
                self.tables[row][group, at] = page

        self.states, written = [], set()
        for index, row in enumerate(step.rows):
            start, count = step.starts[index], step.counts[index]
            assert self.slots[self.slots["row", row]] == self.requests[row].adapter
            if index < step.decodes:
                assert len(self.inputs[row]) - 1 <= start and self.places(row, 0, start + count - 1)
                start = len(self.inputs[row]) - 1
                self.draft(row, count - 1)
            assert start + count <= len(self.inputs[row])
            states = states_of(self.inputs[row][: start + count], self.requests[row])
            self.states.append(states)
            self.computed[row] += states[start:]
            for group, plan in enumerate(self.groups):
                positions = range(start, start + count)
                if plan.kind == "state":
                    self.check(row, group, start - 1, states[start - 1] if start else None)
                    positions = positions[-1:]
                for position in positions:
                    for page, offset, tag in self.places(row, group, position):
                        assert page != NO_PAGE and (page, offset) not in written
                        written.add((page, offset))
                        self.kv.setdefault(page, {})[offset] = (tag, states[position])
        for row, states, count in zip(step.rows, self.states, step.counts, strict=True):
            for group, plan in enumerate(self.groups):
                seen = {"full": len(states), "window": count + plan.window - 1, "state": 1}
                for position in range(len(states))[-seen[plan.kind] :]:
                    self.check(row, group, position, states[position])

    def places(self, row, group, position):
        """Each page of the position's block, with the offset in it and what it is for."""
        plan = self.groups[group]
        block, offset = (0, 0) if plan.kind == "state" else divmod(position, self.page_size)
        pages = (self.tables[row][group, block * plan.pages + at] for at in range(plan.pages))
        return [(page, offset, (group, at)) for at, page in enumerate(pages)]

    def check(self, row, group, position, state):
        for page, offset, tag in self.places(row, group, position):
            assert self.kv[page].get(offset) == (None if state is None else (tag, state))

    def draft(self, row, count):
        """Two in three guesses are right."""
        inputs = self.inputs[row]
        for _ in range(count):
            state = states_of(inputs, self.requests[row])[-1]
            inputs.append((state + (state % 3 == 0)) % VOCABULARY)

    def verify(self, inputs, states, drafts):
        """Drop the rejected drafts, and return the accepted ones."""
        known = first = len(inputs) - drafts
        while known < len(inputs) and inputs[known] == next_token(inputs, states[known - 1]):
            known += 1
        del inputs[known:], states[known:]
        return inputs[first:]

    def sample(self, masks):
        self.calls.append("sample")
        step, result = self.steps[-1], StepResult([])
        for index, (row, states) in enumerate(zip(step.rows, self.states, strict=True)):
            request, inputs, tokens = self.requests[row], self.inputs[row], []
            if index < step.decodes:
                tokens = self.verify(inputs, states, step.counts[index] - 1)
            if step.samples[index]:
                assert len(states) == len(inputs) < len(request.prompt) + request.max_tokens
                tokens.append(self.draw(inputs, states[-1], masks.get(index)))
                inputs.append(tokens[-1])
            result.tokens.append(tokens)
            extras = self.extras(row, step.starts[index], states, tokens)
            if extras != Extras():
                result.extras[index] = extras
        self.in_flight.append(Launched(self, step, result))
        return self.in_flight[-1]

    def draw(self, inputs, state, mask):
        if mask is None:
            return next_token(inputs, state)
        bits = int.from_bytes(mask, "little")
        above = bits >> (skipped := state % bits.bit_length())
        return skipped + (above & -above).bit_length() - 1

    def extras(self, row, start, states, tokens):
        request, extras = self.requests[row], Extras()
        length = len(request.prompt)
        if request.logprobs and tokens:
            extras.logprobs = [score(state) for state in states[-len(tokens) :]]
        if request.logprobs and request.logprobs.prompt_from:
            first = max(start + 1, request.logprobs.prompt_from)
            scored = range(first, min(len(states), length - 1) + 1)
            extras.prompt_logprobs = [score(states[position - 1]) for position in scored]
        if request.pooling and start < length <= len(states):
            extras.pooled = pool(request, self.computed[row])
        if request.return_experts:
            extras.experts = [[[state]] for state in states[start:]]
        return extras

    def hash_embeddings(self, embeddings):
        return array("i", embeddings).tolist()  # small numbers, which token ids also are

    def control(self, command):
        if isinstance(command.operation, StartProfile):
            self.profile = command.operation.folder
        elif isinstance(command.operation, StopProfile):
            if self.profile is None:
                return Reply(command.id, "no profile is running")
            self.profile = None
        return Reply(command.id)


class Rig:
    """An engine, and the channel to it. Replies are collected from their outputs."""

    def __init__(
        self, pages=64, page_size=4, rows=8, budget=32, reuse=True, *,
        cache=(), order="fcfs", drafts=0, adaptive=False, slots=0, groups=ONE_GROUP,
        **engine_options,
    ):  # fmt: skip
        cache = CachePlan(
            reuse_prefixes=reuse,
            page_size=page_size,
            pool_tokens=None,
            groups=groups,
            **dict(cache),
        )
        limits = SchedulerPlan(
            max_batch_tokens=budget, max_running=rows, watchdog_seconds=60, order=order
        )
        plans = (limits, cache, pages * page_size)
        self.scheduler = Scheduler(*plans, adapter_slots=slots)
        if drafts:
            speculation = SpeculationPlan(
                method="ngram",
                tokens=drafts,
                adaptive=adaptive,
                step_tokens=budget - rows,
                step_costs=tuple(1 + 2**power / 16 for power in range(12)),
            )
            self.scheduler = SpeculativeScheduler(*plans, speculation, slots)
        self.model = PagedModel(self.scheduler.pool.total, page_size, rows, budget, groups)
        self.engine = Engine(self.scheduler, self.model, self, **engine_options)
        self.commands, self.events = [], []
        self.requests, self.replies, self.cached = {}, {}, {}

    def receive(self, timeout):
        commands, self.commands = self.commands, []
        return commands

    def send(self, event):
        self.events.append(event)
        if isinstance(event, Progress):
            self.stats = event.stats
            for output in event.outputs:
                self.collect(output)

    def collect(self, output):
        first = output.id not in self.replies
        assert (output.cached_tokens is not None) == first
        if first:
            self.cached[output.id] = output.cached_tokens
            self.replies[output.id] = Output(
                output.id, [], prompt_logprobs=output.prompt_logprobs, pooled=output.pooled
            )
        else:
            assert output.prompt_logprobs is None and output.pooled is None
        reply = self.replies[output.id]
        assert reply.finish is None, "an output followed the last"
        reply.tokens += output.tokens
        reply.finish, reply.error, reply.experts = output.finish, output.error, output.experts
        if output.logprobs:
            reply.logprobs = (reply.logprobs or []) + output.logprobs

    def submit(self, prompt, max_tokens, **fields):
        request = Submit(
            id=len(self.requests), prompt=list(prompt), max_tokens=max_tokens, **fields
        )
        self.requests[request.id] = request
        self.commands.append(request)
        return request.id

    def control(self, operation):
        self.commands.append(Control(0, operation))
        self.turn()
        return [event for event in self.events if isinstance(event, Reply)][-1].error

    def turn(self, times=1):
        for _ in range(times):
            self.engine.turn()

    def run(self):
        for _ in range(20_000):
            self.turn()
            if self.engine.idle:
                assert self.stats.held_pages == self.stats.running == self.stats.queued == 0
                return
        raise AssertionError("the engine hangs")

    def check_replies(self):
        """Every request has ended, with what it would get alone, or a part of it if aborted."""
        for request in self.requests.values():
            reply, wanted = self.replies[request.id], expected(request)
            if reply.finish == "abort":
                assert reply.tokens == wanted.tokens[: len(reply.tokens)]
            elif wanted.finish == "error":
                assert (reply.finish, reply.tokens) == ("error", wanted.tokens) and reply.error
            else:
                assert reply == wanted


def admitted(rig):
    return [admission.request.id for step in rig.model.steps for admission in step.admissions]
