"""What passes between a pipeline stage and its neighbours, around each forward pass."""

from typing import Protocol

import torch
from torch import Tensor

from framework.runner.reports import Reporter
from framework.runner.tables import Tables, to_device
from framework.scheduler.step import Step


class Pipe(Protocol):
    def send(self, x: Tensor) -> None: ...

    def receive(self, out: Tensor) -> Tensor: ...


class Stage:
    def __init__(self, inlet: Pipe | None, outlet: Pipe | None, earlier_mixtures: int) -> None:
        self._inlet, self._outlet, self._earlier_mixtures = inlet, outlet, earlier_mixtures

    def take(self, step: Step, hidden: Tensor, tables: Tables, reporter: Reporter) -> None:
        """The first stage gets the tokens that the last has drawn, and the others a residual."""
        if self._inlet is None:
            if count := len(step.decoded):
                places = [step.rows[:count], step.starts[:count], step.decoded]
                rows, positions, tokens = to_device(places, hidden.device, torch.int32)
                tables.tokens[rows, positions] = tokens
            return
        self._inlet.receive(hidden)
        if self._earlier_mixtures and _reports_experts(step, tables):
            shape = (len(hidden), self._earlier_mixtures, reporter.top_k)
            reporter.earlier = self._inlet.receive(hidden.new_empty(shape, dtype=torch.int32))

    def give(self, step: Step, hidden: Tensor, tables: Tables, reporter: Reporter) -> None:
        if self._outlet is None:
            return
        self._outlet.send(hidden)
        if _reports_experts(step, tables):
            chosen = reporter.chosen_experts(range(len(hidden)))
            if chosen is not None:
                self._outlet.send(chosen)


def _reports_experts(step: Step, tables: Tables) -> bool:
    return any(tables.requests[row].return_experts for row in step.rows)
