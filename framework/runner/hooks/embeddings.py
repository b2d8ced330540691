"""Prompts that arrive as embeddings."""

import secrets

import numpy as np
import torch

from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.hooks.base import Hook
from framework.runner.transfer import to_device

HASH_ROWS_AT_ONCE = 1024


def _matrix(embeddings: bytes, width: int, dtype: type) -> np.ndarray:
    return np.frombuffer(embeddings, dtype).reshape(-1, width)


class GivenEmbeddings(Hook):
    """Puts them where the model's first kernel looks for them."""

    def __init__(self, buffers: Buffers) -> None:
        self._tables, self._hidden = buffers.tables, buffers.hidden

    def before_forward(self, flat: FlatStep) -> None:
        hidden, sequences = self._hidden, flat.sequences
        for at in np.flatnonzero(self._tables.supplies[sequences.rows]).tolist():
            row, start, count, first = (int(array[at]) for array in sequences[:4])
            embeddings = self._tables.requests[row].embeddings
            assert embeddings is not None
            given = _matrix(embeddings, hidden.shape[1], np.float32)[start : start + count].copy()
            hidden[first : first + len(given)] = to_device(given, hidden.device, hidden.dtype)


class ContentHash:
    """A multilinear hash with secret keys, so that no client can aim at another's cached pages."""

    def __init__(self, width: int, device: torch.device) -> None:
        keys = np.frombuffer(bytearray(secrets.token_bytes(8 * 2 * width)), np.int64)
        self._keys, self._width = torch.from_numpy(keys).to(device), width

    def __call__(self, embeddings: bytes) -> list[int]:
        # 16-bit digits under 64-bit keys: two rows collide with a chance near 2**-48.
        digits, hashes = _matrix(embeddings, 2 * self._width, np.int16), []
        for first in range(0, len(digits), HASH_ROWS_AT_ONCE):
            rows = digits[first : first + HASH_ROWS_AT_ONCE].copy()
            words = to_device(rows, self._keys.device, torch.int16)
            hashes.append((words * self._keys).sum(1) >> 1 & (1 << 63) - 1)
        return torch.cat(hashes).tolist()
