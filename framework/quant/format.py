"""What a weight format does. Its torch-free declaration is in `framework.planner.formats`."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

import torch

from framework.weights.source import Stored
from kernels.operands import Matrix


class Format(ABC):
    column_block = 1  # a matrix can be cut between columns at multiples of this, at no loss

    @abstractmethod
    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        """Room for the rows `parts`, one below the other; `experts` is () or (count,)."""

    @abstractmethod
    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        """Put `stored` into a two-dimensional `target` from `row` on, converting if need be."""

    def products(self, usual: ModuleType) -> Any:
        """What multiplies by a dense matrix of this format, given the plan's `kernels.gemm` module."""
        return usual

    def experts(self, usual: ModuleType) -> Any:
        """What runs experts of this format, given the plan's MoE backend."""
        return usual
