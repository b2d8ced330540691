"""RMS norms, and the boundary between two blocks."""

from typing import Any

import torch
from torch import Tensor

from framework.architecture import Block, Norm
from framework.layers.base import Parameter
from framework.layers.context import Context
from framework.weights.loader import Loadable
from framework.weights.source import Source
from partita_kernels.operands import Activations


class NormLayer:
    def __init__(self, spec: Norm, context: Context) -> None:
        self.spec, self._ops = spec, context.ops
        self.weight = torch.empty(spec.size, dtype=context.dtype, device=context.device)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def load(self, source: Source) -> None:
        if source.has(name := f"{self.spec.name}.weight"):
            self.weight.copy_(source.vector(name, self.spec.size))

    def __call__(self, partials: Tensor, residual: Tensor | None = None, **how: Any) -> Activations:
        spec = self.spec
        return self._ops.norm.add_norm(
            partials, residual, self.weight, spec.eps, offset=spec.offset, **how
        )


class WeightlessNorm(NormLayer):
    """The kernels still read a weight, so it holds ones."""

    def __init__(self, size: int, eps: float, context: Context) -> None:
        super().__init__(Norm("", size, eps), context)
        self.weight.fill_(1)

    def load(self, source: Source) -> None:
        pass


class Boundary:
    """Sums a branch's partials over experts and ranks, adds them to the residual, and emits the
    norm in the form that the next branch wants. That is a single kernel on one rank, and in a
    small step on several."""

    def __init__(self, before: Block, norm: Norm | None, context: Context) -> None:
        """With no `norm`, a pipeline stage ends here, or the next branch reads the residual."""
        self._context, self._gain = context, before.gain
        self.norm = NormLayer(norm, context) if norm else None
        self._output_norm = NormLayer(before.output_norm, context) if before.output_norm else None
        scalar = Parameter(context, before.scalar) if before.scalar else None
        self._scalar = scalar.values if scalar else None
        self._reduces = context.group.shard.size > 1 and not before.branch.reduces
        self.parts: list[Loadable] = list(filter(None, (self.norm, self._output_norm, scalar)))

    def reduced(self, partials: Tensor) -> Tensor:
        """Partials whose sum is the branch's whole output."""
        if not self._reduces:
            return partials
        summed = self._context.ops.norm.sum_partials(partials, self._context.dtype)
        return self._context.group.all_reduce(summed)[:, None]

    def __call__(self, partials: Tensor, residual: Tensor, **wanted: Any) -> Activations:
        context, norm, fused = self._context, self.norm, self._context.group.fused
        if fused and self._reduces and norm and not self._output_norm and fused.takes(partials):
            wanted |= {"gain": self._gain, "scalar": self._scalar, "offset": norm.spec.offset}
            return fused.add_norm(partials, residual, norm.weight, norm.spec.eps, **wanted)
        partials = self.reduced(partials)
        if self._output_norm:
            partials = self._output_norm(partials).operand("plain")[:, None]
        if self.norm:
            return self.norm(partials, residual, gain=self._gain, scalar=self._scalar, **wanted)
        summed = context.ops.norm.sum_partials(partials, torch.float32)
        updated = torch.add(residual, summed, alpha=self._gain)
        if self._scalar is not None:
            updated *= self._scalar
        return Activations(wanted.get("out", residual).copy_(updated))
