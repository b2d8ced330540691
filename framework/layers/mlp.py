from torch import Tensor

from framework.architecture import Mlp
from framework.layers.composite import Composite
from framework.layers.context import Batch, Context
from framework.layers.linear import Linear
from kernels.operands import Activations


class MlpLayer(Composite):
    keep_plain = False

    def __init__(self, spec: Mlp, context: Context, index: int = 0) -> None:
        self._activation = spec.activation
        self._gate_up, self._down = Linear(context, *spec.gate_up), Linear(context, spec.down)
        self.parts = (self._gate_up, self._down)
        self.encoding = self._gate_up.encoding

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self._down.terms(self._gate_up.gated(x, self._activation))
