"""One rank's executor: it turns a `Step` into launches, and never waits for the device."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from msgspec import structs

from framework.layers.context import Batch
from framework.layers.decoder import Decoder
from framework.planner.plan import Plan
from framework.protocol import Control, Reply
from framework.runner.arrangement import FlatStep, arrange
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import StepCaches
from framework.runner.hooks.base import Hook
from framework.runner.sampling.pending import Pending
from framework.runner.sampling.sampler import Sampler
from framework.scheduler.step import Step
from partita_kernels.attention.interface import StepShape

H = TypeVar("H", bound=Hook)


class Runner:
    # The rest of `Executor`, which the factory supplies.
    control: Callable[[Control], Reply]
    hash_embeddings: Callable[[bytes], list[int]]

    def __init__(
        self, model: Decoder, plan: Plan, buffers: Buffers, sampler: Sampler, hooks: Sequence[Hook]
    ) -> None:
        self.model, self.buffers, self.sampler, self.hooks = model, buffers, sampler, hooks
        self.device, self.pool, self.graphs = model.context.device, buffers.pool, buffers.graphs
        self._parallel = plan.parallel
        self._launched: FlatStep

    def forward(self, step: Step) -> None:
        buffers = self.buffers
        buffers.tables.update(step, self.pool.blank_page)
        self._launched = flat = self._flatten(step)
        buffers.inputs.send(flat, buffers.outbox.next_slot())
        for hook in self.hooks:
            hook.before_forward(flat)
        self.graphs.run(self.run_model, flat.shape)
        for hook in self.hooks:
            hook.after_forward(flat)

    def sample(self, masks: dict[int, bytes]) -> Pending:
        flat = self._launched
        pending = Pending(len(flat.order))
        if not self.model.architecture.has_head:
            return pending
        self.sampler.sample(flat, masks, pending)
        for hook in self.hooks:
            hook.after_sample(flat, pending)
        return pending.seal(self.device)

    def drafts(self) -> dict[int, list[int]]:
        return {index: own for hook in self.hooks for index, own in hook.drafts().items()}

    def run_model(self, shape: StepShape, only: Sequence[int] | None = None) -> None:
        """The forward pass over whatever the input buffer holds."""
        buffers = self.buffers
        live, rows, positions, metadata = buffers.inputs.tokens(shape)
        caches = StepCaches(buffers.metadata, shape, rows, positions, metadata)
        batch = Batch(live, caches, buffers.expert_ids, self._parallel.dispatcher(shape.mixed))
        for hook in self.hooks:
            batch = hook.extend(batch, shape)
        embedded = self.model.embed(caches.token_ids(), buffers.inlet)
        # It makes a CPU's many small operations cheaper, but gloo's threads cannot write under it.
        with torch.inference_mode(self.device.type == "cpu" and self._parallel.ranks == 1):
            self.model.forward(embedded, batch, buffers.outlet[: shape.tokens], only)

    def hook(self, kind: type[H]) -> H | None:
        return next((hook for hook in self.hooks if isinstance(hook, kind)), None)

    @property
    def weight_bytes(self) -> int:
        return self.model.nbytes + sum(hook.nbytes for hook in self.hooks)

    def _flatten(self, step: Step) -> FlatStep:
        tables = self.buffers.tables
        if idle := not step.rows:
            rows = [tables.padding_row]
            step = structs.replace(step, rows=rows, starts=[0], counts=[1], samples=[False])
        sequences, order = arrange(step, tables)
        shape = StepShape(sum(step.counts), sequences.decodes < len(order))
        if step.agreed:  # all ranks use one dispatcher, and most want as many tokens from each
            tokens, mixed = step.agreed
            shape = StepShape(shape.tokens if self._parallel.sizes_vary(mixed) else tokens, mixed)
        sampled = np.flatnonzero(np.array(step.samples)[order])
        return FlatStep(step, sequences, order, sampled, self.buffers.buckets.pad(shape), idle)
