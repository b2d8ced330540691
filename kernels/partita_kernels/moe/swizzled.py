"""MXFP4 experts as `triton_kernels` wants them on Hopper, and a reference that decodes them.

    values  uint8 [experts, outputs, inputs / 2], shuffled within every 16 rows
    scales  uint8 [experts, outputs, inputs / 32], shuffled within every SCALE_ROWS

Inputs are padded to CHUNK in the values. The library reads scales without a mask, so those are
padded to its whole tiles.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton_kernels import tensor as library
from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

from partita_kernels.moe import reference
from partita_kernels.nvfp4.codes import unpack
from partita_kernels.operands import Activations, Matrix, Packing, cdiv

BLOCK, CHUNK, WARPS = 32, 64, 8
SCALE_ROWS, SCALE_INPUTS = 32 * WARPS, 128


def allocate(
    experts: tuple[int, ...], rows: int, inputs: int, dtype: torch.dtype, device: torch.device
) -> Matrix:
    assert rows % CHUNK == 0
    scale_rows = cdiv(rows, SCALE_ROWS) * SCALE_ROWS
    values, scales = (
        torch.zeros(*experts, *shape, dtype=torch.uint8, device=device)
        for shape in (
            (rows, cdiv(inputs, CHUNK) * CHUNK // 2),
            (scale_rows, cdiv(inputs, SCALE_INPUTS) * SCALE_INPUTS // BLOCK),
        )
    )
    return Matrix(values, dtype, scales=scales, packing=Packing("fp4", inputs, BLOCK))


def write(expert: Matrix, rows: slice, codes: Tensor, exponents: Tensor) -> None:
    """From a byte for each code, of rows that start and end at multiples of 16."""
    assert expert.scales is not None and rows.start % 16 == 0 == len(codes) % 16
    width = expert.values.shape[1]
    codes = F.pad(codes, (0, 2 * width - codes.shape[1]))
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    padded = HopperMXValueLayout(pairs.shape, mx_axis=1).swizzle_data(pairs)
    expert.values[rows] = padded[: len(pairs) // 4, : 4 * width].reshape(pairs.shape)
    scales = _exponents(expert.scales).clone()
    scales[rows, : exponents.shape[1]] = exponents
    layout = HopperMXScaleLayout(scales.shape, mx_axis=1, num_warps=WARPS)
    expert.scales.copy_(layout.swizzle_data(scales).reshape(scales.shape))


def operands(weight: Matrix) -> tuple[library.Tensor, library.Tensor]:
    """The library's views of the codes and the scales, with the inputs before the outputs."""
    assert weight.packing and weight.scales is not None
    experts, rows, _ = weight.values.shape
    shape = [experts, weight.packing.inputs, rows]
    values = library.Storage(
        weight.values.view(experts, rows // 4, -1).mT, HopperMXValueLayout(shape, mx_axis=1)
    )
    scales = library.Storage(
        weight.scales.view(experts, weight.scales.shape[1] // 32, -1).mT,
        HopperMXScaleLayout(shape, mx_axis=1, num_warps=WARPS),
    )
    return library.Tensor(values, library.FP4, shape), library.Tensor(scales)


def _exponents(scales: Tensor) -> Tensor:
    layout = HopperMXScaleLayout(scales.shape, mx_axis=1, num_warps=WARPS)
    plain: Tensor = layout.unswizzle_data(scales.view(len(scales) // 32, -1))
    return plain


def decode(expert: Matrix) -> Tensor:
    """float32 [outputs, inputs]"""
    assert expert.packing and expert.scales is not None
    rows, width = expert.values.shape
    layout = HopperMXValueLayout((rows, width), mx_axis=1)
    values = unpack(layout.unswizzle_data(expert.values.view(rows // 4, -1)))
    scales = _exponents(expert.scales)[:rows, : 2 * width // BLOCK].view(torch.float8_e8m0fnu)
    blocks = values.unflatten(1, (-1, BLOCK)) * scales.float()[..., None]
    return blocks.flatten(1)[:, : expert.packing.inputs]


class _Decoded(Matrix):
    def expert(self, index: int) -> Matrix:
        return Matrix(decode(super().expert(index)).to(self.dtype).contiguous(), self.dtype)


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    first, second = (_Decoded(*each) if each.packing else each for each in (gate_up, down))
    return reference.run_experts(x, ids, weights, first, second, activation, has_gaps)
