from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.layers.bidirectional.parts import Chain, Table
from framework.layers.bidirectional.stack import StackLayer, angles_at
from framework.layers.bidirectional.tower import Grid, TowerLayer
from framework.layers.context import Context
from framework.layers.qwen_vit.spec import QwenVit
from partita_kernels.packed_attention.reference import Packing


class QwenVitLayer(TowerLayer):
    def __init__(self, spec: QwenVit, context: Context) -> None:
        super().__init__(spec, context)
        self._spec = spec
        self._tables = [Table(each, context) for each in spec.tables]
        self._stack, self._merger = StackLayer(spec.stack, context), Chain(spec.merger, context)
        self._taps = {after: Chain(merger, context) for after, merger in spec.taps}
        self._frequencies = torch.tensor(spec.frequencies, device=context.device)
        self.parts = (*self._tables, self._stack, self._merger, *self._taps.values())

    def embed(self, patches: Tensor, grid: Grid) -> Tensor:
        kernel, bias, positions = (each.values for each in self._tables)
        still = patches[:, :, None].expand(-1, -1, self._spec.frames, -1, -1)
        embedded = F.linear(still.flatten(1), kernel.flatten(1), bias)
        learnt = positions.unflatten(0, (1, self._spec.positions_a_side, -1)).permute(0, 3, 1, 2)
        stretched = F.interpolate(learnt, grid, mode="bilinear", align_corners=True)
        return embedded.add_(self.by_token(stretched[0].permute(1, 2, 0)))

    def encode(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        angles = angles_at(self.coordinates(grids), self._frequencies)
        states, tapped = self._stack(embedded, packing, [angles], self._taps)
        width = self._spec.merger[0].inputs
        features = [self._merger(states.view(-1, width))]
        features += (merger(tapped.pop(at).view(-1, width)) for at, merger in self._taps.items())
        return torch.cat(features, dim=1)
