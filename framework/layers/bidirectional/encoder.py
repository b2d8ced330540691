"""The torch side of an `Encoder`."""

import torch
from torch import Tensor

from framework.architecture import Encoder
from framework.layers.base import Composite
from framework.layers.bidirectional.parts import AffineLayer
from framework.layers.bidirectional.pooler import build_pooler
from framework.layers.bidirectional.stack import StackLayer, angles_at
from framework.layers.context import Context
from partita_kernels.packed_attention.reference import Packing


class EncoderModel(Composite):
    def __init__(self, architecture: Encoder, context: Context) -> None:
        assert architecture.pooler
        self.architecture, self.context = architecture, context
        specs = (architecture.tokens, architecture.positions, architecture.segments)
        self._tables = {at: AffineLayer([spec], context) for at, spec in enumerate(specs) if spec}
        self._ropes = [torch.tensor(rope, device=context.device) for rope in architecture.ropes]
        self._stack = StackLayer(architecture.stack, context)
        self.pooler = build_pooler(architecture.pooler, context)
        self.parts = [*self._tables.values(), *self._stack.parts, self.pooler]

    def __call__(self, inputs: Tensor, packing: Packing, rows: Tensor | None = None) -> Tensor:
        """The final states of `rows`, or of all. `inputs` holds ids, positions and segments."""
        embedded, *others = (t.weight.index_select(0, inputs[at]) for at, t in self._tables.items())
        for other in others:
            embedded += other
        angles = [angles_at(inputs[1, :, None], frequencies) for frequencies in self._ropes]
        return self._stack(embedded, packing, angles, rows=rows)[0]
