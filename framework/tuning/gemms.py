"""A GEMM to tune: its shape, its format, and the tiles that the rules give it."""

import torch
from msgspec import Struct

from framework.arithmetic import cdiv
from framework.tuning.operands import UnpackedWeights, Weights
from partita_kernels.gemm.choice import dense_kernel, expert_kernel
from partita_kernels.gemm.shape import GemmShape
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import dense_rules, expert_rules, runnable
from partita_kernels.operands import (
    CODE_TYPES,
    Encoding,
    Matrix,
    scale_columns,
)


class Gemm(Struct, frozen=True, tag=True):
    shape: GemmShape
    encoding: Encoding
    dtype: str
    scale_rows: int
    routed: int = 0  # the experts that a token chooses from, those of other ranks included
    shared: int = 0  # the last experts, which every token takes
    uses: int = 1  # in a step

    def matrix(self, device: torch.device) -> Matrix:
        shape, dtype = self.shape, getattr(torch, self.dtype)
        experts, height = [shape.experts] * bool(shape.experts), shape.outputs * (1 + shape.gated)
        kind = CODE_TYPES.get(self.encoding, dtype)
        values = torch.empty(*experts, height, shape.inputs, dtype=kind, device=device)
        if self.encoding == "plain":
            return Matrix(values, dtype)
        grid = (cdiv(height, self.scale_rows), scale_columns(self.encoding, shape.inputs))
        scales = torch.empty(*experts, *grid, dtype=torch.float32, device=device)
        return Matrix(values, dtype, self.encoding, scales, self.scale_rows)

    def rules(self, tokens: int) -> Tiles:
        shape, weight = self.shape, self.matrix(torch.device("meta"))
        if shape.role == "experts_up" or shape.role == "experts_down":
            return expert_rules(tokens, shape.choices, weight, shape.gated)
        tiles = dense_rules(tokens, weight, shape.role)
        assert tiles, "cuBLAS takes only 16-bit GEMMs, which are not tuned"
        return tiles

    def runnable(self, tiles: Tiles, tokens: int) -> Tiles:
        return runnable(tiles, self.shape, self.matrix(torch.device("meta")))

    def weights(self, device: torch.device, cold_bytes: int = 0) -> Weights:
        return UnpackedWeights(self, device, cold_bytes)

    def uses_tiles(self, tokens: int) -> bool:
        """Whether any step that the entry for so many tokens serves is left to the tiles."""
        shape, weight = self.shape, self.matrix(torch.device("meta"))
        return "tiles" in (
            expert_kernel(size, shape.choices, weight, shape.gated)
            if shape.role == "experts_up" or shape.role == "experts_down"
            else dense_kernel(size, weight, shape.role)
            for size in range(tokens // 2 + 1, tokens + 1, max(1, tokens // 32))
        )

    def rows(self, tokens: int) -> float:
        """The tokens that meet one matrix, on average."""
        return tokens * (self.shape.choices - self.shared) / self.routed if self.routed else tokens
