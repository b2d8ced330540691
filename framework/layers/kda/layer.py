import torch
from torch import Tensor

from framework.layers.base import Parameter
from framework.layers.context import Context
from framework.layers.kda.spec import KimiDelta
from framework.layers.linear import Linear
from framework.layers.recurrent.layer import RecurrentLayer
from partita_kernels.operands import Activations
from partita_kernels.recurrent.interface import States, Tokens, Work


class KimiDeltaLayer(RecurrentLayer):
    def __init__(self, spec: KimiDelta, context: Context) -> None:
        super().__init__(spec, context, gate_columns=spec.key_dim + 1)
        self._floor, self._kda = spec.floor, context.ops.module("kda")
        self._gates = Linear(context, *spec.gates)
        self._gates_up = [Linear(context, projection) for projection in spec.gates_up]
        self.parts, self.keep_plain = [*self.parts, self._gates, *self._gates_up], True

    def _filter(self, convolution: list[Parameter]) -> tuple[Tensor, Tensor | None]:
        """The checkpoint has three filters, which load into slices of one."""
        taps = torch.cat([part.values for part in convolution], dim=1)
        for part, own in zip(convolution, taps.chunk(3, dim=1), strict=True):
            part.values = own
        return taps, None

    def _project(self, x: Activations) -> tuple[Tensor, Tensor, Tensor]:
        widths = [len(rows) for rows in self._gates.rows]
        *halves, betas = self._gates(Activations(x.operand("plain"))).split(widths, dim=1)
        steps, output_gate = (
            up(Activations(half.contiguous()))
            for up, half in zip(self._gates_up, halves, strict=True)
        )
        return self._inputs(x), torch.cat((steps, betas), dim=1), output_gate

    def _tokens(self, convolved: Tensor, gates: Tensor) -> Tokens:
        queries, keys, values = convolved.chunk(3, dim=1)
        steps, betas = gates.split([self._keys, self._heads], dim=1)
        return Tokens(queries, keys, values, steps, betas)

    def _scan(self, tokens: Tokens, states: States, work: Work) -> Tensor:
        out: Tensor = self._kda.scan(tokens, self._decay, self._floor, states, work)
        return out

    def _normed(self, x: Tensor, gate: Tensor) -> Activations:
        eps = self._spec.norm_eps
        return Activations(self._kda.sigmoid_gated_norm(x, gate, self._norm.values, eps))
