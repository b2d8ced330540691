"""A step's results on their way to the host."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.runner.sampling.logprobs import Scores
from framework.scheduler.step import Extras, StepResult


class Pending:
    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._sampled: tuple[list[int], Tensor] | None = None
        self._scores: tuple[list[int], Scores] | None = None
        self._extras: list[tuple[int, str, Callable[[], Any]]] = []
        self._accepted: tuple[list[int], Tensor] | None = None
        self._finished: torch.cuda.Event | None = None

    def add_tokens(self, indices: list[int], tokens: Tensor) -> None:
        """`tokens` is on the host, and may still be on its way there."""
        self._sampled = indices, tokens

    def add_accepted(self, indices: list[int], counts: Tensor) -> None:
        """Each of these sequences sampled after every draft token, and had `counts` accepted."""
        self._accepted = indices, counts.to("cpu", non_blocking=True, copy=True)

    def add_scores(self, indices: list[int], scores: Scores) -> None:
        self._scores = indices, scores

    def add_extra(self, index: int, field: str, read: Callable[[], Any]) -> None:
        self._extras.append((index, field, read))

    def seal(self, device: torch.device) -> "Pending":
        if device.type == "cuda":
            self._finished = torch.cuda.Event()
            self._finished.record()
        return self

    def wait(self) -> StepResult:
        if self._finished:
            self._finished.synchronize()
        tokens: list[list[int]] = [[]] * self._sequences
        if self._sampled:
            for index, token in zip(self._sampled[0], self._sampled[1].tolist(), strict=False):
                tokens[index] = [*tokens[index], token]
        if self._accepted:
            for index, count in zip(self._accepted[0], self._accepted[1].tolist(), strict=False):
                del tokens[index][count + 1 :]
        extras: dict[int, Extras] = defaultdict(Extras)
        if self._scores:
            for index, scores in zip(self._scores[0], self._scores[1].read(), strict=True):
                extras[index].logprobs = [*(extras[index].logprobs or ()), scores]
        for index, field, read in self._extras:
            setattr(extras[index], field, read())
        return StepResult(tokens, dict(extras))
