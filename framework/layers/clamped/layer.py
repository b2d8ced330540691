from torch import Tensor

from framework.layers.clamped.spec import ClampedMoe
from framework.layers.context import Batch, Context
from framework.layers.decoder import build_layer
from framework.layers.mlp.layer import MlpLayer
from framework.layers.mlp.spec import Mlp
from framework.layers.moe.layer import MoeLayer
from partita_kernels.operands import Activations


class ClampedMlpLayer(MlpLayer):
    def __init__(self, spec: Mlp, context: Context) -> None:
        super().__init__(spec, context)
        self._kernels = context.ops.module("clamped_silu")

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        inner = self._kernels.gated(self._gate_up(x, batch.segments))
        return self._down.partials(Activations(inner), batch.segments)


class ClampedMoeLayer(MoeLayer):
    shared_class = staticmethod(build_layer)  # Hy4's shared expert is not clamped

    def __init__(self, spec: ClampedMoe, context: Context) -> None:
        super().__init__(spec, context)
        if not context.moe.in_pytorch:
            from partita_kernels.clamped_silu import experts  # it imports Triton

            packed = self._experts.gate_up.packing
            self._experts.backend = experts.PackedBackend() if packed else experts.Backend()
            self.encoding = "plain"  # its rows are sorted before they are quantised
