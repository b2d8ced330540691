"""What a weight format does. Its torch-free declaration is in `framework.planner.formats`."""

from typing import Protocol

import torch

from framework.weights.source import Stored
from kernels.operands import Matrix


class Format(Protocol):
    column_block: int  # a matrix can be cut between columns at multiples of this, at no loss

    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        """Room for the rows `parts`, one below the other; `experts` is () or (count,)."""

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        """Put `stored` into a two-dimensional `target` from `row` on, converting if need be."""
