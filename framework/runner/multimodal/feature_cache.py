"""The tower's latest results, so that neither a later chunk nor a later request repeats them."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from framework.runner.transfer import to_device


class FeatureCache:
    """An image takes any rows of one slab, so the cache neither grows nor fragments memory."""

    def __init__(self, slab: Tensor) -> None:
        """`slab` is [tokens, width], and holds the largest image."""
        self.slab = slab
        self._rows: OrderedDict[Hashable, np.ndarray] = OrderedDict()  # least recently used first
        self.clear()

    def clear(self) -> None:
        self._rows.clear()
        self._free = np.arange(len(self.slab))

    def get(self, key: Hashable, tokens: slice) -> Tensor | None:
        if key not in self._rows:
            return None
        self._rows.move_to_end(key)
        return self.slab.index_select(0, self._on_device(self._rows[key][tokens]))

    def put(self, key: Hashable, features: Tensor) -> None:
        while len(self._free) < len(features):
            self._free = np.concatenate((self._free, self._rows.popitem(last=False)[1]))
        self._rows[key] = self._free[: len(features)].copy()
        self._free = self._free[len(features) :]
        self.slab.index_copy_(0, self._on_device(self._rows[key]), features)

    def _on_device(self, rows: np.ndarray) -> Tensor:
        return to_device(rows, self.slab.device, torch.int64)
