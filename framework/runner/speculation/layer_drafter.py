"""Drafting one token a pass, with an MTP or EAGLE layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.architecture.decoder import DRAFT
from framework.layers.context import Batch
from framework.layers.draft import DraftLayer
from framework.planner.plan import Plan
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import StepCaches
from framework.runner.graphs import Call
from framework.runner.speculation.learned_drafter import LearnedDrafter
from framework.scheduler.step import Step
from partita_kernels.attention.interface import Sequences, StepShape
from partita_kernels.sampling.reference import Draws


class LayerDrafter(LearnedDrafter):
    """Its KV at position t is made from the model's state at t and the token t + 1."""

    layer: DraftLayer

    def __init__(self, buffers: Buffers, plan: Plan, *parts: Any) -> None:
        super().__init__(buffers, plan, *parts)
        most, hidden, lasts = plan.max_decodes, buffers.hidden, self._lasts
        self._states = hidden.new_zeros(len(lasts), hidden.shape[1])  # each row's latest
        self._carried = hidden.new_zeros(most, hidden.shape[1])  # from one pass to the next
        self._positions = lasts.new_zeros(most)
        moe = self.layer.feed_forward.moe
        self._expert_ids = lasts.new_zeros(1, most * moe.router.choices if moe else 0)
        # Its experts then take every rank's tokens, so all run as many passes, of one size.
        self._serves_peers = bool(moe) and plan.parallel.mode == "dp_attention"

    def calls(self) -> Iterator[Call]:
        yield (self._start,)
        yield from super().calls()

    def _widest_pass(self, plan: Plan) -> int:
        return plan.scheduler.max_running

    def _keep_pace(self, step: Step, count: int) -> None:
        if self._serves_peers and (passes := step.agreed_drafts[1] - count):
            self._propose(step, np.array([self._tables.padding_row]), np.array([1]), passes)

    def _propose(self, step: Step, rows: np.ndarray, starts: np.ndarray, count: int) -> None:
        used, ones = len(rows), np.ones_like(rows)
        widest = step.agreed_drafts[0] if self._serves_peers else used
        shape = self._buffers.buckets.pad(StepShape(widest, False))
        # One plan serves every pass: attention stops at each token's real position.
        self._send(shape, Sequences(rows, starts + count - 2, ones, ones.cumsum() - 1, used), count)
        self._graphs.run(self._start)
        for _ in range(count):
            self._graphs.run(self._guess, shape)

    def _following(self, rows: Tensor, positions: Tensor) -> Tensor:
        return self._tables.tokens[rows, positions + 1].clamp_min_(0)

    def _learn(self, state: Tensor, rows: Tensor, positions: Tensor, batch: Batch) -> None:
        self._states[self.verifier.sampling_rows] = state[self.verifier.sources]
        self.layer.store(self._following(rows, positions), state, batch)

    def _start(self) -> None:
        rows = self._rows[: len(self._positions)]
        torch.mul(self._lasts[rows] - 1, rows != self._tables.padding_row, out=self._positions)
        self._positions.clamp_min_(0)  # when it is compiled, no step has run
        torch.index_select(self._states, 0, rows, out=self._carried)

    def _guess(self, shape: StepShape) -> None:
        tables, count = self._tables, shape.tokens
        rows, positions, state = self._rows[:count], self._positions[:count], self._carried[:count]
        caches = StepCaches(self._metadata, shape, rows, positions, self._planned).suffixed(DRAFT)
        batch = Batch(self._live, caches, self._expert_ids)
        logits, following = self.layer(self._following(rows, positions), state, batch)
        draws = Draws(self._draws.settings[:count], self._draws.counters[:count])
        guessed = torch.add(positions, 2, out=draws.counters[:, 2])
        tables.tokens[rows, guessed] = self._sampler.draw(logits, draws, None).clamp_min_(0)
        state.copy_(following)
        positions.add_(rows != tables.padding_row)
