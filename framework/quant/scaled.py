"""What the 8-bit formats share: codes, and a float32 scale for each block of them."""

import math

import torch
import torch.nn.functional as F

from framework.arithmetic import cdiv
from framework.quant.format import Format
from framework.weights.source import Stored
from framework.weights.upload import upload_soon
from partita_kernels.activation_quant.reference import to_codes
from partita_kernels.operands import (
    CODE_LIMITS,
    CODE_TYPES,
    GROUP,
    SMALLEST_AMAX,
    Encoding,
    Matrix,
    scale_columns,
)


class Scaled(Format):
    encoding: Encoding
    row_block = 1
    column_block = 1  # 1: a scale covers its whole rows, wherever they are cut

    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        # Where a part starts or ends inside a block, scales are repeated for smaller blocks.
        scale_rows = math.gcd(self.row_block, *map(len, parts[:-1]), *(p.start for p in parts))
        rows = sum(map(len, parts))
        codes = torch.empty(*experts, rows, inputs, dtype=CODE_TYPES[self.encoding], device=device)
        grid = (cdiv(rows, scale_rows), scale_columns(self.encoding, inputs))
        scales = torch.empty(*experts, *grid, dtype=torch.float32, device=device)
        return Matrix(codes, dtype, self.encoding, scales, scale_rows)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        columns = self.column_block if self.column_block > 1 else len(stored.columns)
        if stored.values.dtype == target.values.dtype and _copy(target, row, stored, columns):
            return
        for rows, values in stored.decoded_pieces(target.values.device, row):
            _copy(target, rows.start, self._quantize(values, columns), columns)

    def _quantize(self, values: torch.Tensor, columns: int) -> Stored:
        rows, inputs = values.shape
        padding = (0, -inputs % columns, 0, -rows % self.row_block)
        padded = F.pad(values, padding) if any(padding) else values.contiguous()
        blocks = padded.view(-1, self.row_block, padded.shape[1] // columns, columns)
        amax = blocks.abs().amax((1, 3), keepdim=True).clamp_min(SMALLEST_AMAX)
        scales = amax / CODE_LIMITS[self.encoding]
        codes = to_codes(blocks.div_(scales), self.encoding).view(padded.shape)[:rows, :inputs]
        block = (self.row_block, columns)
        return Stored(codes, range(rows), range(inputs), scales[:, 0, :, 0], block)


def _copy(target: Matrix, row: int, stored: Stored, columns: int) -> bool:
    """Keep the codes as they are, if each of the target's blocks lies within a stored one."""
    scales = stored.scales_every(target.scale_rows, columns)
    if scales is None:
        return False
    assert target.scales is not None
    upload_soon(target.values[row : row + len(stored.rows)], stored.values)
    upload_soon(target.scales.narrow(0, row // target.scale_rows, len(scales)), scales)
    return True


class Int8(Scaled):
    encoding = "int8"


class Fp8(Scaled):
    encoding = "fp8"


class Fp8Block(Scaled):
    encoding = "fp8_group"
    row_block = column_block = GROUP
