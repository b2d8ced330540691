"""A step's results on their way to the host, with whatever requests asked for beyond tokens."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.layers.decoder import Decoder
from framework.protocol import Submit
from framework.runner.buffers import Buffers
from framework.runner.sampling.logprobs import Scores, score_prompt
from framework.runner.sampling.pooling import ChunkPooler
from framework.scheduler.step import Extras, StepResult

PROMPT_ROWS_AT_ONCE = 256  # bounds the logits of a long prompt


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
        """These sequences drew a token after each of their drafts, of which `counts` were right."""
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


class Reporter:
    """Prompt logprobs, pooled states and chosen experts, from the last forward pass."""

    def __init__(self, model: Decoder, buffers: Buffers, top_k: int) -> None:
        self._model, self._hidden, self._expert_ids = model, buffers.hidden, buffers.expert_ids
        self._pooler = ChunkPooler(model.pooler)
        self.top_k = top_k
        self.earlier: Tensor | None = None  # the experts that earlier stages chose

    def report(
        self, pending: Pending, index: int, request: Submit, row: int, start: int, tokens: range
    ) -> None:
        """`tokens` are the sequence's places in the batch, the first at position `start`."""
        hidden = self._hidden[tokens.start : tokens.stop]
        if scores := self._score_prompt(request, start, hidden):
            pending.add_extra(
                index, "prompt_logprobs", lambda: [e for s in scores for e in s.read()]
            )
        if request.pooling and start < len(request.prompt):
            pooled = self._pooler.add(request, row, start, hidden[: len(request.prompt) - start])
            if pooled is not None:
                pending.add_extra(index, "pooled", pooled.to("cpu", non_blocking=True).tolist)
        if request.return_experts:
            pending.add_extra(index, "experts", self._experts(tokens))

    def _score_prompt(self, request: Submit, start: int, hidden: Tensor) -> list[Scores]:
        asked = request.logprobs
        if asked is None or asked.prompt_from is None:
            return []
        scores, end = [], min(start + len(hidden) + 1, len(request.prompt))
        for first in range(max(start + 1, asked.prompt_from), end, PROMPT_ROWS_AT_ONCE):
            targets = request.prompt[first : min(first + PROMPT_ROWS_AT_ONCE, end)]
            logits = self._model.logits(hidden[first - 1 - start :][: len(targets)])
            scores.append(score_prompt(self._model.context.ops, logits, targets, asked))
        return scores

    def chosen_experts(self, tokens: range) -> Tensor | None:
        """[tokens, MoE layers up to the end of this stage, top_k]; None if there are none."""
        chosen = [
            layer.chosen(self._expert_ids, tokens.stop)[tokens.start :, None, : self.top_k]
            for layer in self._model.moe_layers
        ]
        if self.earlier is not None:
            chosen.insert(0, self.earlier[tokens.start : tokens.stop])
        return torch.cat(chosen, dim=1) if chosen else None

    def _experts(self, tokens: range) -> Callable[[], list[list[list[int]]]]:
        if (chosen := self.chosen_experts(tokens)) is None:
            return lambda: [[] for _ in tokens]
        return chosen.to("cpu", non_blocking=True).tolist
