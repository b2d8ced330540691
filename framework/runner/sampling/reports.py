"""What requests ask of a forward pass beyond tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.layers.decoder import Decoder
from framework.protocol import Submit
from framework.runner.buffers import Buffers
from framework.runner.sampling.logprobs import Scores, score_prompt
from framework.runner.sampling.pending import Pending
from framework.runner.sampling.pooling import ChunkPooler

PROMPT_ROWS_AT_ONCE = 256  # bounds the logits of a long prompt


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
