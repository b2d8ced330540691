"""MXFP4 experts for `moe=triton_kernels`."""

import torch
import torch.nn.functional as F

from framework.planner.storage import MX_BLOCK
from framework.quant.weight_only import Microscaled
from framework.weights.source import Stored
from partita_kernels.moe import swizzled
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Matrix


class SwizzledMxfp4(Microscaled):
    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        return swizzled.allocate(experts, sum(map(len, parts)), inputs, dtype, device)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        device = target.values.device
        if stored.codes == "fp4" and (kept := self._kept(stored, device)):
            for place, rows in stored.pieces(row):
                exponents = kept[0][place.start - row : place.stop - row]
                swizzled.write(target, place, stored.read(rows, device), exponents)
            return
        for place, values in stored.decoded_pieces(device, row):
            groups = F.pad(values, (0, -values.shape[1] % MX_BLOCK)).unflatten(1, (-1, MX_BLOCK))
            swizzled.write(target, place, *self._round(groups.contiguous(), target.dtype))

    def experts(self, backend: MoeBackend) -> MoeBackend:
        return backend
