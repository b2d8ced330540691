"""Pooling a decoder's final states, which come a chunk at a time."""

import numpy as np
import torch
from torch import Tensor

from framework.layers.bidirectional.parts import Chain
from framework.layers.bidirectional.pooler import token_weights
from framework.protocol import Submit
from framework.runner.transfer import to_device
from framework.spec.pooler import Mode


class ChunkPooler:
    def __init__(self, head: Chain | None) -> None:
        self._head = head
        self._so_far: dict[tuple[int, int], Tensor] = {}  # by row and mode

    def add(self, request: Submit, row: int, start: int, hidden: Tensor) -> Tensor | None:
        """Take the states from position `start` on. The prompt's last gives the result."""
        modes = request.pooling_modes
        for at, mode in enumerate(modes):
            part = _pool(mode, request, start, hidden)
            if start and mode != "last" and (earlier := self._so_far.get((row, at))) is not None:
                part = torch.maximum(part, earlier) if mode == "max" else part + earlier
            self._so_far[row, at] = part
        if start + len(hidden) < len(request.prompt):
            return None
        pooled = torch.cat([self._so_far.pop((row, at)) for at in range(len(modes))])
        return self._head(pooled[None])[0] if self._head and request.pool_head else pooled


def _pool(mode: Mode, request: Submit, start: int, hidden: Tensor) -> Tensor:
    if mode == "last":
        return hidden[-1].to(torch.float32, copy=True)
    positions = np.arange(start, start + len(hidden))
    weights = token_weights(mode, positions, request.pool_from, len(request.prompt))
    shares = to_device(weights, hidden.device, torch.float32)
    if mode == "max":
        return hidden.masked_fill(shares[:, None] == 0, -torch.inf).amax(0).float()
    return shares @ hidden.float()
