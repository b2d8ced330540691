"""The two sources of draft tokens: a request's own past, and a network of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.architecture import Shard
from framework.architecture.decoder import DRAFT
from framework.arithmetic import round_up
from framework.layers.context import Batch
from framework.layers.draft import DraftLayer, DraftNetwork
from framework.layers.storage import matrices, plain_tensors
from framework.planner.plan import Plan
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import BackendFactory, CacheMetadata, StepCaches
from framework.runner.graphs import Call
from framework.runner.hooks.base import Hook
from framework.runner.sampling.reports import Pending
from framework.runner.speculation.verifier import Verifier
from framework.runner.tables import send
from framework.scheduler.step import Step
from framework.weights.loader import load, open_source
from partita_kernels.attention.interface import Sequences, StepShape
from partita_kernels.sampling.interface import SamplerBackend
from partita_kernels.sampling.reference import Draws


class Drafter(Hook):
    """It drafts before its verifier reads the tokens, and learns after that has accepted them."""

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
        self._keep_step(step, count)
        self.verifier.before_forward(flat)

    def drafts(self) -> dict[int, list[int]]:
        return self.verifier.drafts()

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        self.verifier.after_sample(flat, pending)

    def calls(self) -> Iterator[Call]:
        return self.verifier.calls()

    def _propose(self, step: Step, rows: np.ndarray, starts: np.ndarray, count: int) -> None:
        """Write `count` tokens after each row's last. `starts` bounds that one's position."""
        raise NotImplementedError

    def _keep_step(self, step: Step, count: int) -> None:
        """Do what other ranks need of this one, if they draft more than its `count` tokens."""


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


class LearnedDrafter(Drafter):
    """A network with KV of its own, which it makes from the model's states after each step."""

    def __init__(
        self,
        buffers: Buffers,
        plan: Plan,
        layer: DraftNetwork,
        attention: BackendFactory,
        sampler: SamplerBackend,
    ) -> None:
        super().__init__(buffers, plan)
        self.layer, self._plan, self._sampler = layer, plan, sampler
        spec, most, hidden, lasts = layer.spec, plan.max_decodes, buffers.hidden, self._lasts
        self._metadata = CacheMetadata(
            spec.caches(Shard()), buffers.pool, self._tables, buffers.context, plan, attention
        )
        self._features = layer.tap(len(hidden)) if spec.taps else hidden
        decodes = buffers.buckets.decodes
        widest = next(size for size in decodes if size >= self._widest_pass(plan))
        self._shapes = [StepShape(size, False) for size in reversed(decodes) if size <= widest]
        self._planned = lasts.new_zeros(max(map(self._metadata.size, self._shapes)))
        self._inputs = lasts.new_zeros(4 + 8 * round_up(most, 4))
        self._live, self._length, self._rows, self._draws = self._views(self._inputs)
        self._expert_ids = lasts.new_zeros(1, 0)

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        super().after_sample(flat, pending)
        self._graphs.run(self._store, flat.shape)

    def calls(self) -> Iterator[Call]:
        yield from super().calls()
        yield from ((self._store, shape) for shape in self._buffers.buckets.shapes())
        yield from ((self._guess, shape) for shape in self._shapes)

    def load_weights(self) -> None:
        device = self._lasts.device
        load([self.layer], open_source(self._plan, self.layer.spec, device), device, quiet=True)

    def weights(self) -> Iterator[Tensor]:
        return (tensor for matrix in matrices(self.layer) for tensor in plain_tensors(matrix))

    @property
    def nbytes(self) -> int:
        return self.layer.nbytes

    def _widest_pass(self, plan: Plan) -> int:
        raise NotImplementedError

    def _guess(self, shape: StepShape) -> None:
        """One pass, over what was sent. It draws with the randomness that the model will use at
        each position, so that two like distributions sample alike."""
        raise NotImplementedError

    def _learn(self, state: Tensor, rows: Tensor, positions: Tensor, batch: Batch) -> None:
        """Write the KV of a step's tokens."""
        raise NotImplementedError

    def _store(self, shape: StepShape) -> None:
        live, rows, positions, _ = self._buffers.inputs.tokens(shape)
        state = self.layer.state_of(self._features[: shape.tokens])
        caches = StepCaches(self._metadata, shape, rows, positions, None).suffixed(DRAFT)
        self._learn(state, rows, positions, Batch(live, caches, self._expert_ids))

    def _send(
        self, shape: StepShape, decodes: Sequences, count: int, offsets: np.ndarray | int = 0
    ) -> None:
        """A pass's tokens, for drafts of `count`. `offsets` go where `Draws` has positions."""
        tables, rows, used = self._tables, decodes.rows, len(decodes.rows)
        inputs = torch.zeros(self._inputs.shape, dtype=torch.int32)
        live, length, all_rows, draws = self._views(inputs)
        live[0], length[0] = int(np.count_nonzero(rows != tables.padding_row)), count
        all_rows.fill_(tables.padding_row).numpy()[:used] = rows
        draws.settings.numpy()[:used] = tables.settings[rows]
        counters = draws.counters.numpy()[:used]
        counters[:, :2], counters[:, 2] = tables.seeds[rows], offsets
        send(inputs.numpy(), self._inputs)
        planned = np.zeros(self._metadata.size(shape), np.int32)
        self._metadata.plan(shape, decodes, planned)
        send(planned, self._planned)

    def _views(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Draws]:
        most = (len(inputs) - 4) // 8
        head, rows, settings, counters = inputs.split([4, most, 4 * most, 3 * most])
        draws = Draws(settings.view(torch.float32).view(-1, 4), counters.view(-1, 3))
        return head[:1], head[1:2], rows, draws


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

    def _keep_step(self, step: Step, count: int) -> None:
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
