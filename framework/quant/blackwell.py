"""NVFP4 weights and activations, laid out for Blackwell's tensor cores."""

import math
from importlib import import_module

import torch

from framework.arithmetic import round_up
from framework.errors import CheckpointError
from framework.quant.format import Format, Gemm
from framework.weights.source import Stored
from framework.weights.upload import upload
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.nvfp4.codes import BLOCK, write_swizzled
from partita_kernels.operands import Matrix
from partita_kernels.ops import Ops


class Nvfp4Blackwell(Format):
    column_block = 4 * BLOCK

    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        rows = sum(map(len, parts))
        codes = torch.empty(*experts, rows, inputs // 2, dtype=torch.uint8, device=device)
        grid = (*experts, round_up(rows, 128), inputs // BLOCK)
        scales = torch.zeros(grid, dtype=torch.float8_e4m3fn, device=device)
        extras = tuple(torch.ones(experts, dtype=torch.float32, device=device) for _ in range(3))
        return Matrix(codes, dtype, scales=scales, extras=extras)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        scales, advice = stored.scales_every(1, BLOCK), "use quant.scheme=w4a16"
        if (
            stored.block[1] != BLOCK
            or not stored.packed
            or scales is None
            or stored.input_scale is None
        ):
            raise CheckpointError(f"{stored.name} is not NVFP4 with an input scale; {advice}")
        inverse, alpha, gain = target.extras
        input_scale = stored.input_scale
        if row > 0:  # one GEMM has one gain, and one range for its input
            input_scale = max(input_scale, 1 / inverse.item())
            if not math.isclose(gain.item(), stored.gain, rel_tol=1e-6):
                raise CheckpointError(
                    f"{stored.name} has another global scale than the projection that it runs "
                    f"with; {advice}"
                )
        assert target.scales is not None
        upload(target.values[row : row + len(stored.rows)], stored.values)
        write_swizzled(target.scales, row, scales)
        inverse.fill_(1 / input_scale)
        alpha.fill_(input_scale * stored.gain)
        gain.fill_(stored.gain)

    def gemm(self, ops: Ops) -> Gemm:
        return import_module("partita_kernels.nvfp4.blackwell")

    def experts(self, backend: MoeBackend) -> MoeBackend:
        return import_module("partita_kernels.nvfp4.blackwell").Backend()
