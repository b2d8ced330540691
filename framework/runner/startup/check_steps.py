"""The steps of the start-up check. They need no scheduler, and only a few pages."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from framework.arithmetic import cdiv, round_up
from framework.planner.plan import Plan
from framework.protocol import Sampling, Submit
from framework.scheduler.step import NO_SLOT, Admission, Step
from partita_kernels.attention.interface import LEAST_SHARED, StepShape

DECODES = 10  # beside a step's prefills
OWN_STATES = 3  # so many sequences at each end of a step have their own; the others share one
SAMPLED = StepShape(3, False)
SAMPLINGS = (
    Sampling(temperature=2.0, top_k=40, top_p=0.9, repetition_penalty=2.0, logit_bias={0: -9.0}),
    Sampling(temperature=2.0),
)


class _Sequence(NamedTuple):
    start: int
    tokens: int
    blocks: list[int]


class CheckSteps:
    """Every decode and one prefill of each step go on from one cached prefix."""

    def __init__(self, plan: Plan, vocabulary: int) -> None:
        self._plan, self._vocabulary, self._random = plan, vocabulary, random.Random(0)
        self._page = page = plan.cache.page_size
        self._longest = plan.max_len - 1
        self._prefix = min(round_up(LEAST_SHARED + 1, page), self._longest // 2 // page * page)
        self._shared = list(range(self._prefix // page))
        self._block_pages = plan.cache.pages_a_block
        self._state_pages = (
            (2 * OWN_STATES + 1) * plan.cache.groups[-1].pages * plan.cache.has_state
        )

    def pages(self, shapes: list[StepShape]) -> int:
        sequences = (each for shape in (*shapes, SAMPLED) for each in self._sequences(shape))
        blocks = 1 + max(each.blocks[-1] for each in sequences)
        return self._state_pages + blocks * self._block_pages

    def __call__(self, shapes: list[StepShape], adapter: int) -> Iterator[tuple[Step, bool]]:
        """Each step, and whether its kernels are to be compared."""
        chunk = self._plan.scheduler.max_batch_tokens
        for start in range(0, self._prefix, chunk):
            filling = _Sequence(start, min(chunk, self._prefix - start), self._shared)
            yield self._step([filling], adapter), False
        for shape in shapes:
            yield self._step(self._sequences(shape), adapter), True
        for sampling in SAMPLINGS:
            yield self._step(self._sequences(SAMPLED), adapter, sampling), True

    def _sequences(self, shape: StepShape) -> list[_Sequence]:
        page, prefix, rows = self._page, self._prefix, self._plan.scheduler.max_running
        decodes = min(DECODES, shape.tokens // 4, rows // 3) if shape.mixed else shape.tokens
        # Decodes take turns at the places of a page, and so read each other's keys.
        turns, first = min(page, self._longest - prefix), len(self._shared)
        sequences = [
            _Sequence(prefix + at % turns, 1, [*self._shared, first + at // turns])
            for at in range(min(decodes, rows))
        ]
        left, start = max(2, shape.tokens - 1 - decodes) * shape.mixed, prefix  # one row pads
        left = min(left, shape.tokens - decodes)
        while left > 0 and len(sequences) < rows:
            share = cdiv(left, 2) if start and len(sequences) + 1 < rows else left
            count, free = min(share, self._longest - start), first
            if sequences:
                free = sequences[-1].blocks[-1] + 1
            own = range(free, free + cdiv(count, page))
            sequences.append(_Sequence(start, count, [*self._shared[: start // page], *own]))
            left, start = left - count, 0
        return sequences

    def _step(
        self, sequences: list[_Sequence], adapter: int, sampling: Sampling | None = None
    ) -> Step:
        step = Step(samples=[sampling is not None] * len(sequences))
        for row, (start, count, blocks) in enumerate(sequences):
            adapted = bool(adapter) and row % 3 != 1
            request = Submit(
                id=0,
                prompt=self._random.choices(range(self._vocabulary), k=start + count),
                max_tokens=1,
                sampling=sampling or Sampling(),
                adapter=adapter * adapted,
            )
            step.rows.append(row)
            step.starts.append(start)
            step.counts.append(count)
            step.admissions.append(Admission(row, request, [], 0 if adapted else NO_SLOT))
            from_end = 2 * OWN_STATES + 1 + row - len(sequences)
            state = row if row < OWN_STATES else max(OWN_STATES, from_end)
            step.page_grants += ((row, *grant) for grant in self._grants(blocks, state))
        return step

    def _grants(self, blocks: list[int], state: int) -> Iterator[tuple[int, int, list[int]]]:
        """The first pages hold the states."""
        groups = self._plan.cache.groups
        first = 1 + self._state_pages
        for index, group in enumerate(groups):
            if group.kind == "state":
                yield index, 0, [1 + state * group.pages + at for at in range(group.pages)]
                continue
            starts = (first + block * self._block_pages for block in blocks)
            yield index, 0, [start + at for start in starts for at in range(group.pages)]
            first += group.pages
