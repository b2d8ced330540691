"""int8 whose dense layers quantise their input as the checkpoint was calibrated to."""

from types import ModuleType

import torch
from torch import Tensor

from framework.errors import CheckpointError
from framework.quant.format import Gemm
from framework.quant.scaled import Int8
from framework.weights.source import Stored
from partita_kernels.operands import Activations, Matrix
from partita_kernels.ops import Ops


class StaticInt8(Int8):
    """A dense matrix takes plain input. Its `extras` are the input's [scale, zero point], and an
    offset for each row: the bias, less the zero point's share of the GEMM.

    Experts share one quantised input, so they keep a dynamic scale for each token.
    """

    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        matrix = super().allocate(experts, parts, inputs, dtype, device)
        if experts:
            return matrix
        sizes = (2, len(matrix.values))
        extras = tuple(torch.empty(size, dtype=torch.float32, device=device) for size in sizes)
        return matrix._replace(encoding="plain", extras=extras)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        super().write(target, row, stored)
        if not target.extras:
            return
        if stored.input_scale is None:
            raise CheckpointError(
                f"the checkpoint lacks {stored.name}.input_scale; use quant.scheme=dynamic"
            )
        calibration = (float(stored.input_scale), float(stored.input_zero_point))
        if row > 0:
            calibration = _union(calibration, tuple(target.extras[0].tolist()))
        target.extras[0].copy_(torch.tensor(calibration))

    def finish(self, target: Matrix, bias: Tensor | None) -> None:
        assert target.scales is not None
        (scale, zero_point), offsets = target.extras
        sums = [rows.sum(1, dtype=torch.int32) for rows in target.values.split(256)]
        offsets.copy_(torch.cat(sums) * target.scales[:, 0] * (-scale * zero_point))
        if bias is not None:
            offsets += bias

    def gemm(self, ops: Ops) -> Gemm:
        return _StaticGemm(ops.gemm, ops.module("static_int8"))


def _union(*calibrations: tuple[float, ...]) -> tuple[float, float]:
    """Projections that run as one GEMM share a range that covers each one's."""
    if len({zero_point for _, zero_point in calibrations}) == 1:
        return max(scale for scale, _ in calibrations), calibrations[0][1]
    low = min((-128 - zero_point) * scale for scale, zero_point in calibrations)
    high = max((127 - zero_point) * scale for scale, zero_point in calibrations)
    scale = (high - low) / 255
    return scale, round(-128 - low / scale)


class _StaticGemm:
    """The usual int8 GEMMs after our own quantisation. The offsets hold the bias already."""

    def __init__(self, usual: Gemm, kernels: ModuleType) -> None:
        self._usual, self._kernels = usual, kernels

    def _operands(self, x: Activations, weight: Matrix) -> tuple[Activations, Matrix, Tensor]:
        calibration, offsets = weight.extras
        quantized = self._kernels.quantize(x.operand("plain"), calibration)
        return quantized, weight._replace(encoding="int8"), offsets

    def linear(self, x: Activations, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._usual.linear(*self._operands(x, weight))

    def gated_linear(
        self, x: Activations, weight: Matrix, bias: Tensor | None, activation: str
    ) -> Tensor:
        return self._usual.gated_linear(*self._operands(x, weight), activation)

    def linear_partials(
        self, x: Activations, weight: Matrix, bias: Tensor | None = None, *, precise: bool = False
    ) -> Tensor:
        return self._usual.linear_partials(*self._operands(x, weight), precise=precise)
