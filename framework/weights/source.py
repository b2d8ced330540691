"""What a layer reads its weights from."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from framework.architecture import Projection
from framework.arithmetic import cdiv
from framework.weights.integers import PackedIntegers
from framework.weights.upload import uploaded
from partita_kernels.nvfp4.codes import fp4_values, split_nibbles
from partita_kernels.operands import GROUP

CODES = {torch.uint8: "fp4", torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
PIECE_VALUES = 1 << 22  # converted at a time, which bounds the float32 copies


class Stored(NamedTuple):
    """Some rows and columns of a matrix, in the checkpoint's format and not yet read."""

    values: Tensor
    rows: range
    columns: range
    scales: Tensor | None = None  # of the whole matrix, one for each block
    block: tuple[int, int] = (1, 1)  # the rows and columns that a scale covers
    gain: float = 1.0  # NVFP4's scale for the whole matrix
    name: str = ""
    input_scale: float | None = None  # if calibrated: input = (code - zero point) * scale
    input_zero_point: float = 0.0
    integers: PackedIntegers | None = None  # `values` then holds their words

    @property
    def codes(self) -> str | None:
        """Their kind, as a `Packing` names it; None for plain weights."""
        if self.integers:
            return f"int{self.integers.codes.bits}"
        return CODES.get(self.values.dtype)

    @property
    def packed(self) -> bool:
        """Two FP4 codes a byte. `values` has every byte that holds one of our columns."""
        return self.values.dtype == torch.uint8

    def scales_every(self, rows: int, columns: int) -> Tensor | None:
        """Scales for blocks of this size, or None unless each lies within one stored block."""
        if self.scales is None or (self.integers and self.integers.groups is not None):
            return None
        grid = self.scales
        for axis, (span, step) in enumerate(((self.rows, rows), (self.columns, columns))):
            size, count = self.block[axis], cdiv(len(span), step)
            first, last = span.start // size, (span.stop - 1) // size
            if first == last or (size == step and span.start % step == 0):
                if grid.shape[axis] != last + 1 - first:
                    grid = grid.narrow(axis, first, last + 1 - first)
                if count > last + 1 - first:
                    grid = grid.expand((count, -1) if axis == 0 else (-1, count))
            elif size % step == 0 and span.start % step == 0:
                firsts = torch.arange(span.start, span.stop, step, device=grid.device)
                grid = grid.index_select(axis, firsts // size)
            else:
                return None
        return grid

    def pieces(self, row: int) -> Iterator[tuple[slice, range]]:
        """Its rows, a few at a time, each time with their place when counted from `row`."""
        height = max(1, PIECE_VALUES // len(self.columns) // GROUP) * GROUP
        for first in range(0, len(self.rows), height):
            rows = self.rows[first : first + height]
            yield slice(row + first, row + first + len(rows)), rows

    def decoded_pieces(self, device: torch.device, row: int) -> Iterator[tuple[slice, Tensor]]:
        """The values that the codes stand for, in float32, with their rows counted from `row`."""
        return ((place, self._decode(rows, device)) for place, rows in self.pieces(row))

    def read(self, rows: range, device: torch.device) -> Tensor:
        """One code or value for each weight. Those that were packed are uint8."""
        if self.integers:
            return self.integers.codes.read(rows, self.columns, device)
        values = uploaded(self.values.narrow(0, rows.start - self.rows.start, len(rows)), device)
        if self.packed:
            return split_nibbles(values).narrow(1, self.columns.start % 2, len(self.columns))
        return values

    def input_groups(self, device: torch.device) -> Tensor:
        """The column of `scales` for each of our columns."""
        first, end = self.columns.start, self.columns.stop
        if self.integers and self.integers.groups is not None:
            return self.integers.groups[first:end].to(device)
        return torch.arange(first, end, device=device) // self.block[1]

    def _decode(self, rows: range, device: torch.device) -> Tensor:
        values = self.read(rows, device)
        values = fp4_values(values) if self.packed else values.float()
        if self.scales is None:
            return values
        scales = self.scales[rows.start // self.block[0] : cdiv(rows.stop, self.block[0])]
        scales = scales.to(device).float() * self.gain
        if self.block[0] > 1 and len(scales) > 1:
            places = torch.arange(len(rows), device=device) + rows.start % self.block[0]
            scales = scales[places // self.block[0]]
        groups = self.input_groups(device) if scales.shape[1] > 1 else slice(None)
        if self.integers:
            values -= self.integers.zero_points(rows, scales.shape[1], device)[:, groups]
        return values.mul_(scales[:, groups])


class Source(Protocol):
    def has(self, name: str) -> bool:
        """False for the tensors that an update leaves as they are."""

    def matrix(self, projection: Projection, rows: range, columns: range) -> Stored:
        """It has no rows if the source lacks the matrix."""

    def vector(self, name: str, size: int) -> Tensor: ...
