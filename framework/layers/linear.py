"""This rank's part of one or more projections that share an input, held as one matrix."""

import torch
from torch import Tensor

from framework.architecture import Projection, Shard
from framework.layers.context import Context
from framework.quant.format import Format
from framework.spec.tensors import tensor_names
from framework.weights.source import Source
from partita_kernels.lora.interface import Factors, Segments
from partita_kernels.operands import Activations


class Linear:
    def __init__(
        self,
        context: Context,
        *projections: Projection,
        shard: Shard | None = None,
        format: Format | None = None,
    ) -> None:
        """`shard` and `format` are given where they are not the rank's and the plan's."""
        self._ops, self._projections, shard = context.ops, projections, shard or context.group.shard
        self._format = format or context.format_of(projections)
        self._gemm = self._format.gemm(context.ops)
        self._pieces = [(each, rows) for each in projections for rows in each.pieces(shard)]
        self.rows = [rows for _, rows in self._pieces]
        self._columns = projections[0].columns(shard)
        place = (context.dtype, context.device)
        self.weight = self._format.allocate((), self.rows, len(self._columns), *place)
        self.encoding = self.weight.encoding
        self._calibrations: dict[int, tuple[float | None, float]] = {}  # by a part's first row
        self.bias: Tensor | None = None
        # The ranks' outputs are summed after a split of the inputs, so only one adds the bias.
        if any(p.bias and (p.split != "inputs" or shard.rank == 0) for p in projections):
            self.bias = torch.zeros(len(self.weight.values), dtype=place[0], device=place[1])
        self._room, self._factors = context.adapters, None
        if (room := context.adapters) and projections[0].name in room.projections:
            sizes = (tuple(map(len, self.rows)), len(self._columns), room.slots, room.rank)
            self._factors = room.held[tuple(self._pieces)] = Factors.allocate(*sizes, *place)
        self.keep_plain = self._factors is not None  # adapters read the input unquantised

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def load(self, source: Source) -> None:
        if not any(source.has(name) for part in self._projections for name in tensor_names(part)):
            return
        row = 0
        for projection, rows in self._pieces:
            stored = source.matrix(projection, rows, self._columns)
            if stored.rows:
                self._calibrations[row] = stored.input_scale, stored.input_zero_point
            elif kept := self._calibrations.get(row):  # it still widens the parts' shared range
                stored = stored._replace(input_scale=kept[0], input_zero_point=kept[1])
            self._format.write(self.weight, row, stored)
            if projection.bias and self.bias is not None and source.has(f"{projection.name}.bias"):
                bias = source.vector(f"{projection.name}.bias", projection.outputs)
                self.bias[row : row + len(rows)].copy_(bias[rows.start : rows.stop])
            row += len(rows)
        self._format.finish(self.weight, self.bias)

    def __call__(self, x: Activations, segments: Segments | None = None) -> Tensor:
        y = self._gemm.linear(x, self.weight, self.bias)
        return self._adapted(y, x, segments) if segments else y

    def gated(
        self, x: Activations, activation: str, reader: "Linear", segments: Segments | None = None
    ) -> Activations:
        """The gated activation of this projection, in a form that `reader` takes."""
        if segments and self._factors:
            return Activations(self._adapted(self(x), x, segments, activation))
        blocked = self.encoding == reader.encoding == "fp8_group"
        if blocked and self.bias is None and not reader.keep_plain:
            return self._ops.gemm.gated_codes(x, self.weight, activation)
        return Activations(self._gemm.gated_linear(x, self.weight, self.bias, activation))

    def partials(
        self, x: Activations, segments: Segments | None = None, *, precise: bool = False
    ) -> Tensor:
        """[tokens, partials, outputs], for a consumer that adds them up."""
        partials = self._gemm.linear_partials(x, self.weight, self.bias, precise=precise)
        if segments:
            self._adapted(partials[:, 0], x, segments)
        return partials

    def _adapted(
        self, y: Tensor, x: Activations, segments: Segments, activation: str | None = None
    ) -> Tensor:
        if not (self._room and self._factors):
            return y
        operands = (y, x.operand("plain"), self._factors, segments)
        return self._room.backend.add_deltas(*operands, activation)
