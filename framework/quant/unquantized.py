"""Weights in the model's dtype."""

import torch

from framework.quant.format import Format
from framework.weights.source import Stored
from framework.weights.upload import upload_soon
from partita_kernels.operands import Matrix


class Unquantized(Format):
    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        shape = (*experts, sum(map(len, parts)), inputs)
        return Matrix(torch.empty(shape, dtype=dtype, device=device), dtype)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        if stored.scales is None:
            upload_soon(target.values[row : row + len(stored.rows)], stored.values)
            return
        for rows, values in stored.decoded_pieces(target.values.device, row):
            target.values[rows] = values
