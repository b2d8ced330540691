"""What every drafter does in a step, and the drafter that repeats a request's own past."""

from collections.abc import Iterator

import numpy as np

from framework.planner.plan import Plan
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.graphs import Call
from framework.runner.hooks.base import Hook
from framework.runner.sampling.pending import Pending
from framework.runner.speculation.verifier import Verifier
from framework.runner.transfer import send
from framework.scheduler.step import Step


class Drafter(Hook):
    """It writes draft tokens before each forward pass, and its verifier judges them after it."""

    def __init__(self, buffers: Buffers, plan: Plan) -> None:
        assert plan.speculation
        self.verifier = Verifier(buffers, plan.speculation.tokens)
        self._buffers, self._tables, self._graphs = buffers, buffers.tables, buffers.graphs
        self._lasts = self.verifier.lasts

    def before_forward(self, flat: FlatStep) -> None:
        step = flat.step
        rows, starts, counts = np.array((step.rows, step.starts, step.counts))[:, : step.decodes]
        count = int(counts.max(initial=1)) - 1
        if count:
            self._propose(step, rows[counts > 1], starts[counts > 1], count)
        self._keep_pace(step, count)
        self.verifier.before_forward(flat)

    def drafts(self) -> dict[int, list[int]]:
        return self.verifier.drafts()

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        self.verifier.after_sample(flat, pending)

    def calls(self) -> Iterator[Call]:
        return self.verifier.calls()

    def _propose(self, step: Step, rows: np.ndarray, starts: np.ndarray, count: int) -> None:
        """Write `count` tokens after each row's last, whose position is at most its `starts`."""
        raise NotImplementedError

    def _keep_pace(self, step: Step, count: int) -> None:
        """Run empty passes for the sake of other ranks, if they draft more than `count` tokens."""


class NgramDrafter(Drafter):
    def __init__(self, buffers: Buffers, plan: Plan) -> None:
        super().__init__(buffers, plan)
        self._asked = self._lasts.new_zeros(4 + self._tables.padding_row)  # the count, then rows

    def calls(self) -> Iterator[Call]:
        yield from super().calls()
        yield (self._look_up,)

    def _propose(self, step: Step, rows: np.ndarray, starts: np.ndarray, count: int) -> None:
        asked = np.full(len(self._asked), self._tables.padding_row, np.int32)
        asked[0], asked[4 : 4 + len(rows)] = count, rows
        send(asked, self._asked)
        self._graphs.run(self._look_up)

    def _look_up(self) -> None:
        rows = self._asked[4:]
        lasts = self._lasts[rows] * (rows != self._tables.padding_row)
        self._buffers.context.ops.ngram.propose(self._tables.tokens, rows, lasts, self._asked[:1])
