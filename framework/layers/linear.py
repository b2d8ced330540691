"""This rank's part of one or more projections that share an input, held as one matrix."""

import torch
from torch import Tensor

from framework.architecture import Projection
from framework.layers.context import Context
from framework.weights.source import Source
from kernels.operands import Activations


class Linear:
    def __init__(self, context: Context, *projections: Projection) -> None:
        self._ops, self._projections = context.ops, projections
        self._format = context.format_of(projections)
        self._gemm = self._format.products(context.ops.gemm)
        shard = context.group.shard
        self.rows = [projection.rows(shard) for projection in projections]
        self._columns = projections[0].columns(shard)
        place = (context.dtype, context.device)
        self.weight = self._format.allocate((), self.rows, len(self._columns), *place)
        self.encoding = self.weight.encoding
        self.bias: Tensor | None = None
        # The ranks' outputs are summed after a split of the inputs, so only one adds the bias.
        if any(p.bias and (p.split != "inputs" or shard.rank == 0) for p in projections):
            self.bias = torch.zeros(len(self.weight.values), dtype=place[0], device=place[1])

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def load(self, source: Source) -> None:
        row = 0
        for projection, rows in zip(self._projections, self.rows, strict=True):
            self._format.write(self.weight, row, source.matrix(projection, rows, self._columns))
            if projection.bias and self.bias is not None:
                bias = source.vector(f"{projection.name}.bias", projection.outputs)
                self.bias[row : row + len(rows)].copy_(bias[rows.start : rows.stop])
            row += len(rows)
        self._format.finish(self.weight, self.bias)

    def __call__(self, x: Activations) -> Tensor:
        return self._gemm.linear(x, self.weight, self.bias)

    def gated(self, x: Activations, activation: str) -> Tensor:
        return self._gemm.gated_linear(x, self.weight, self.bias, activation)

    def terms(self, x: Tensor, *, precise: bool = False) -> Tensor:
        """[tokens, terms, outputs], for a consumer that adds them up."""
        encoded = self._ops.encoding.encode(x, self.encoding)
        return self._gemm.linear_terms(encoded, self.weight, self.bias, precise=precise)
