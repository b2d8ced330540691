from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from framework.layers.bidirectional.parts import AffineLayer, Table
from framework.layers.bidirectional.stack import StackLayer
from framework.layers.bidirectional.tower import Grid, TowerLayer
from framework.layers.context import Context
from framework.layers.siglip.spec import Siglip
from partita_kernels.packed_attention.reference import Packing


class SiglipLayer(TowerLayer):
    def __init__(self, spec: Siglip, context: Context) -> None:
        super().__init__(spec, context)
        self._tables = [Table(each, context) for each in spec.tables]
        self._stack = StackLayer(spec.stack, context)
        self._connector = AffineLayer([spec.connector], context)
        self.parts = (*self._tables, self._stack, self._connector)

    def embed(self, patches: Tensor, grid: Grid) -> Tensor:
        kernel, bias, positions = (each.values for each in self._tables)
        embedded = F.linear(patches.flatten(1), kernel.flatten(1), bias)
        return embedded.add_(self.by_token(positions.unflatten(0, grid)))

    def encode(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        states, _ = self._stack(embedded, packing)
        return self._connector(states.view(-1, self._connector.weight.shape[1]))
