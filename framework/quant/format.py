"""What a weight format does. Its torch-free declaration is in `framework.planner.formats`."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from framework.architecture import Projection
from framework.weights.source import Stored
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix
from partita_kernels.ops import Ops


class Gemm(Protocol):
    """As in `partita_kernels.gemm.reference`."""

    def linear(self, x: Activations, weight: Matrix, bias: Tensor | None = None) -> Tensor: ...

    def gated_linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None, activation: str
    ) -> Tensor: ...

    def linear_partials(
        self, x: Activations, weight: Matrix, bias: Tensor | None = None, *, precise: bool = False
    ) -> Tensor: ...


class Format(ABC):
    @property
    def column_block(self) -> int:
        """A matrix can be cut between columns at multiples of this, at no loss."""
        return 1

    def holding(self, projection: Projection) -> "Format":
        """This format, for a rank's part of that matrix."""
        return self

    def held_for(self, backend: MoeBackend) -> "Format":
        """This format, in the layout that a MoE backend wants of experts."""
        return self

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

    def finish(self, target: Matrix, bias: Tensor | None) -> None:  # noqa: B027 (optional)
        """Refresh what a dense matrix derives from all of its parts, once they are written."""

    def gemm(self, ops: Ops) -> Gemm:
        """What multiplies by a dense matrix."""
        return ops.gemm

    def experts(self, backend: MoeBackend) -> MoeBackend:
        """What runs experts of this format, given the plan's MoE backend."""
        return backend
