"""Seeded random weights, for measuring speed without a checkpoint."""

import zlib

import torch
from torch import Tensor

from framework.architecture import Projection
from framework.weights.source import Stored

BRANCH_GAIN = 0.1  # the embedding then dominates the residual, and tokens spread over all experts


class RandomSource:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device

    def has(self, name: str) -> bool:
        return True

    def matrix(self, projection: Projection, rows: range, columns: range) -> Stored:
        spread = projection.inputs**-0.5 * (BRANCH_GAIN if projection.split == "inputs" else 1)
        if projection.name.endswith("embed_tokens"):
            spread = 0.25
        key = f"{projection.name}{rows}{columns}"
        return Stored(self._noise(key, len(rows), len(columns)).mul_(spread), rows, columns)

    def vector(self, name: str, size: int) -> Tensor:
        return self._noise(name, size) * 0.01 + (0 if name.endswith("bias") else 1)

    def _noise(self, key: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device)
        generator.manual_seed(zlib.crc32(f"{self._seed} {key}".encode()))
        return torch.randn(shape, generator=generator, device=self._device)
