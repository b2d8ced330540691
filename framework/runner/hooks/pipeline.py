"""What passes between a pipeline stage and its neighbours, around each forward pass."""

from typing import Protocol

import torch
from torch import Tensor

from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.hooks.base import Hook
from framework.runner.sampling.reports import Reporter
from framework.runner.tables import Tables
from framework.runner.transfer import to_device
from framework.scheduler.step import Step


class Pipe(Protocol):
    def send(self, x: Tensor) -> None: ...

    def receive(self, out: Tensor) -> Tensor: ...


class PipelineStage(Hook):
    def __init__(
        self,
        buffers: Buffers,
        reporter: Reporter,
        *,
        inlet: Pipe | None,
        outlet: Pipe | None,
        earlier_moe_layers: int,
    ) -> None:
        self._tables, self._hidden, self._reporter = buffers.tables, buffers.carried, reporter
        self._inlet, self._outlet, self._earlier_moe_layers = inlet, outlet, earlier_moe_layers

    def before_forward(self, flat: FlatStep) -> None:
        """The first stage gets the tokens that the last has sampled, and the others a residual."""
        step, tables, reporter = flat.step, self._tables, self._reporter
        hidden = self._hidden[: flat.shape.tokens]
        if self._inlet is None:
            if count := len(step.decoded):
                places = [step.rows[:count], step.starts[:count], step.decoded]
                rows, positions, tokens = to_device(places, hidden.device, torch.int32)
                tables.tokens[rows, positions] = tokens
            return
        self._inlet.receive(hidden)
        if self._earlier_moe_layers and _reports_experts(step, tables):
            shape = (len(hidden), self._earlier_moe_layers, reporter.top_k)
            reporter.earlier = self._inlet.receive(hidden.new_empty(shape, dtype=torch.int32))

    def after_forward(self, flat: FlatStep) -> None:
        if self._outlet is None:
            return
        self._outlet.send(self._hidden[: flat.shape.tokens])
        if _reports_experts(flat.step, self._tables):
            chosen = self._reporter.chosen_experts(range(flat.shape.tokens))
            if chosen is not None:
                self._outlet.send(chosen)


def _reports_experts(step: Step, tables: Tables) -> bool:
    return any(tables.requests[row].return_experts for row in step.rows)
