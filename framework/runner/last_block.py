"""A long step leaves out the model's last block, and then runs it where its result is read."""

from typing import Any

import torch
from torch import Tensor

from framework.layers.context import Batch
from framework.layers.decoder import Decoder

LEAST_TOKENS = 1025  # in a shorter step, reading the block's weights takes most of its time


class LastBlock:
    """Each call turns the residuals of some rows of `hidden` into final hidden states."""

    def __init__(self, model: Decoder, hidden: Tensor, sources: Tensor, expert_ids: Tensor) -> None:
        self._model, self._hidden, self._sources = model, hidden, sources
        everything = torch.full((1,), len(hidden), dtype=torch.int32, device=hidden.device)
        unread: Any = None  # what only attention needs
        self._batch = Batch(everything, unread, unread, unread, unread, expert_ids)

    def run_for_all(self, tokens: int) -> None:
        self._model.run_last_block(
            self._hidden[:tokens].clone(), self._batch, self._hidden[:tokens]
        )

    def run_for_draws(self, count: int) -> None:
        """Unused draws repeat the first token, and so write the same state."""
        sources = self._sources[:count]
        residual = self._hidden.index_select(0, sources)
        out = torch.empty_like(residual)
        self._model.run_last_block(residual, self._batch, out)
        self._hidden.index_copy_(0, sources, out)
