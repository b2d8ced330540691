from torch import Tensor

from framework.layers.base import Layer
from framework.layers.context import Batch, Context
from framework.layers.linear import Linear
from framework.layers.mlp.spec import Mlp
from partita_kernels.operands import Activations


class MlpLayer(Layer):
    row_wise = True

    def __init__(self, spec: Mlp, context: Context) -> None:
        self._activation = spec.activation
        self._gate_up, self._down = Linear(context, *spec.gate_up), Linear(context, spec.down)
        self.parts = (self._gate_up, self._down)
        self.feeds(self._gate_up)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        inner = self._gate_up.gated(x, self._activation, self._down, batch.segments)
        return self._down.partials(inner, batch.segments)
