"""LoRA adapters on one rank: all of them on the host, and those in use in the device's slots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.arithmetic import round_up
from framework.layers.context import Batch, Context, Rows
from framework.planner.adapters import RANK_STEP, WEIGHTS_FILE, AdapterConfig
from framework.planner.plan import Plan
from framework.runner.arrangement import FlatStep
from framework.runner.hooks.base import Hook
from framework.runner.transfer import send
from framework.scheduler.step import NO_SLOT
from framework.weights.adapter import read_factors
from partita_kernels.attention.interface import StepShape
from partita_kernels.lora.interface import (
    bind_segments,
    count_words,
    plan_segments,
)

RANDOM = -1  # the id of the adapter that the start-up check uses


class _Adapter(NamedTuple):
    rank: int
    factors: dict[Rows, tuple[Tensor, ...]]  # this rank's A and B, as [rank, *]


class Adapters(Hook):
    def __init__(self, context: Context, plan: Plan) -> None:
        assert context.adapters and plan.lora
        self._context, self._plan, self._room = context, plan, context.adapters
        self._max_rank, slots = plan.lora.max_rank, plan.lora.slots
        self._loaded: dict[int, _Adapter] = {}
        self._held = [0] * slots  # by slot: the adapter
        self._row_slots = np.full(plan.scheduler.max_running + 1, slots)
        self._ranks = torch.zeros(slots + 1, dtype=torch.int32, device=context.device)
        sizes = range(1, plan.scheduler.max_batch_tokens + 1)
        self._buffer = self._ranks.new_zeros(max(count_words(tokens, slots) for tokens in sizes))

    def load_weights(self) -> None:
        assert self._plan.lora
        for number, path in enumerate(self._plan.lora.adapters.values(), 1):
            self.load(number, path)

    def weights(self) -> Iterator[Tensor]:
        return (part for factors in self._room.held.values() for part in (factors.down, factors.up))

    def load(self, adapter: int, path: str) -> None:
        context, config = self._context, AdapterConfig.read(path, self._max_rank)
        whole = read_factors(Path(path, WEIGHTS_FILE), config, self._plan.checkpoint.architecture())
        factors, shard, most = {}, context.group.shard, 0
        for part in (part for fused in self._room.held for part in fused if part[0] in whole):
            projection, rows = part
            (down, up), columns = whole[projection], projection.columns(shard)
            own = down[:, columns.start : columns.stop], up[:, rows.start : rows.stop]
            factors[part], most = tuple(map(self._on_host, own)), max(most, len(down))
        self._loaded[adapter] = _Adapter(round_up(most, RANK_STEP), factors)

    def unload(self, adapter: int) -> None:
        self._loaded.pop(adapter, None)

    @contextmanager
    def random_adapter(self) -> Iterator[int]:
        """The id of an adapter whose changes are about as large as the projections' outputs."""
        context, shard = self._context, self._context.group.shard
        generator = torch.Generator(context.device).manual_seed(0)

        def noise(width: int, spread: float) -> Tensor:
            values = torch.randn(RANK_STEP, width, generator=generator, device=context.device)
            return (values * spread).to(context.dtype)

        factors: dict[Rows, tuple[Tensor, ...]] = {
            (part, rows): (
                noise(len(part.columns(shard)), part.inputs**-0.5),
                noise(len(rows), 0.5 * RANK_STEP**-0.5),
            )
            for fused in self._room.held
            for part, rows in fused
        }
        self._loaded[RANDOM] = _Adapter(RANK_STEP, factors)
        try:
            yield RANDOM
        finally:
            self.unload(RANDOM)
            self._held = [0] * len(self._held)

    def before_forward(self, flat: FlatStep) -> None:
        slots, sequences, tokens = len(self._held), flat.sequences, flat.shape.tokens
        for admission in flat.step.admissions:
            slot, adapter = admission.slot, admission.request.adapter
            self._row_slots[admission.row] = slots if slot == NO_SLOT else slot
            if slot != NO_SLOT and self._held[slot] != adapter:
                self._fill(slot, self._loaded[adapter])
                self._held[slot] = adapter
        token_slots = np.repeat(self._row_slots[sequences.rows], sequences.counts)
        send(plan_segments(token_slots, tokens, slots), self._buffer)

    def extend(self, batch: Batch, shape: StepShape) -> Batch:
        return batch._replace(segments=bind_segments(self._buffer, shape.tokens, self._ranks))

    def _on_host(self, factor: Tensor) -> Tensor:
        pinned = self._context.device.type == "cuda"
        return torch.empty(factor.shape, dtype=self._context.dtype, pin_memory=pinned).copy_(factor)

    def _fill(self, slot: int, adapter: _Adapter) -> None:
        places: list[Tensor] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for fused, factors in self._room.held.items():
            for part, down, up in zip(fused, factors.down[slot], factors.ups, strict=True):
                places += (pair := (down, up[slot]))
                copies += zip(pair, adapter.factors.get(part, ()), strict=False)
        torch._foreach_zero_(places)
        for place, values in copies:
            place[: len(values)].copy_(values, non_blocking=True)
        self._ranks[slot].fill_(adapter.rank)
