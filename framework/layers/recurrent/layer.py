import torch
from torch import Tensor

from framework.layers.base import Layer, Parameter
from framework.layers.context import Batch, Caches, Context
from framework.layers.kda.spec import KimiDelta
from framework.layers.linear import Linear
from framework.layers.recurrent.spec import GatedDelta, Mamba2
from partita_kernels.operands import Activations
from partita_kernels.recurrent.interface import Decay, States, Tokens, Work


class RecurrentLayer(Layer):
    """A step with drafts leaves the state alone. `accept` then runs the accepted tokens again,
    from inputs that were set aside, which costs far less memory than a state for each draft."""

    gate_first: bool
    norm_group: int

    def __init__(
        self, spec: GatedDelta | Mamba2 | KimiDelta, context: Context, gate_columns: int
    ) -> None:
        self._spec, self._kernels, ranks = spec, context.ops.recurrent, context.group.shard.size
        self._keys, self._values = spec.keys // ranks, spec.values // ranks
        self._channels, self._heads = 2 * self._keys + self._values, spec.heads // ranks
        self._inputs, self._output = Linear(context, *spec.inputs), Linear(context, spec.output)
        convolution = [Parameter(context, vector) for vector in spec.convolution]
        decay = [Parameter(context, vector) for vector in spec.decay]
        self._norm = Parameter(context, spec.norm)
        self._taps, self._bias = self._filter(convolution)
        self._decay = Decay(*(vector.values for vector in decay))
        self.parts = [self._inputs, self._output, self._norm, *convolution, *decay]
        self.feeds(self._inputs)
        self._set_aside = [
            torch.zeros(context.draft_rows, width, dtype=context.dtype, device=context.device)
            for width in (self._channels, gate_columns * self._heads)
        ]

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        mixed, gates, output_gate = self._project(x)
        if rows := min(len(mixed), len(self._set_aside[0])):  # decodes come first
            for kept, new in zip(self._set_aside, (mixed, gates), strict=True):
                kept[:rows] = new[:rows]
        work = batch.caches.state(self._spec.name).work
        normed = self._normed(self._mix(mixed, gates, batch.caches, work), output_gate)
        return self._output.partials(normed)

    def accept(self, drafted: Tensor, caches: Caches) -> None:
        mixed, gates = self._set_aside
        self._mix(mixed, gates, caches, Work(drafted))

    def _mix(self, mixed: Tensor, gates: Tensor, caches: Caches, work: Work) -> Tensor:
        name = self._spec.name
        history, states = (caches.state(each).states for each in (f"{name}.conv1d", name))
        convolved = self._kernels.convolve(mixed, self._taps, self._bias, history, work)
        return self._scan(self._tokens(convolved, gates), states, work)

    def _filter(self, convolution: list[Parameter]) -> tuple[Tensor, Tensor | None]:
        """The convolution's weight and its bias."""
        return convolution[0].values, convolution[1].values if len(convolution) > 1 else None

    def _scan(self, tokens: Tokens, states: States, work: Work) -> Tensor:
        return self._kernels.scan(tokens, self._decay, states, work)

    def _normed(self, x: Tensor, gate: Tensor) -> Activations:
        return self._kernels.gated_norm(
            x,
            gate,
            self._norm.values,
            eps=self._spec.norm_eps,
            group=self.norm_group,
            gate_first=self.gate_first,
            encoding=self._output.encoding,
        )

    def _project(self, x: Activations) -> tuple[Tensor, Tensor, Tensor]:
        """The convolution's input, the heads' gates, and the output's gate."""
        raise NotImplementedError

    def _tokens(self, convolved: Tensor, gates: Tensor) -> Tokens:
        raise NotImplementedError


class GatedDeltaLayer(RecurrentLayer):
    gate_first = False

    def __init__(self, spec: GatedDelta, context: Context) -> None:
        super().__init__(spec, context, gate_columns=2)
        self._gates, self.norm_group = Linear(context, *spec.gates), spec.value_dim
        self.parts, self.keep_plain = [*self.parts, self._gates], True

    def _project(self, x: Activations) -> tuple[Tensor, Tensor, Tensor]:
        mixed, output_gate = self._inputs(x).split([self._channels, self._values], dim=1)
        return mixed, self._gates(Activations(x.operand("plain"))), output_gate

    def _tokens(self, convolved: Tensor, gates: Tensor) -> Tokens:
        queries, keys, values = convolved.split([self._keys, self._keys, self._values], dim=1)
        betas, steps = gates.chunk(2, dim=1)
        return Tokens(queries, keys, values, steps, betas)


class SigmoidGatedDeltaLayer(GatedDeltaLayer):
    def __init__(self, spec: GatedDelta, context: Context) -> None:
        super().__init__(spec, context)
        self._kda = context.ops.module("kda")

    def _normed(self, x: Tensor, gate: Tensor) -> Activations:
        norm = (self._norm.values, self._spec.norm_eps)
        return Activations(self._kda.sigmoid_gated_norm(x, gate.contiguous(), *norm))


class Mamba2Layer(RecurrentLayer):
    gate_first = True

    def __init__(self, spec: Mamba2, context: Context) -> None:
        super().__init__(spec, context, gate_columns=1)
        self.norm_group = spec.values // spec.key_heads

    def _project(self, x: Activations) -> tuple[Tensor, Tensor, Tensor]:
        widths = [self._values, self._channels, self._heads]
        output_gate, mixed, steps = self._inputs(x).split(widths, dim=1)
        return mixed, steps, output_gate

    def _tokens(self, convolved: Tensor, gates: Tensor) -> Tokens:
        values, keys, queries = convolved.split([self._values, self._keys, self._keys], dim=1)
        return Tokens(queries, keys, values, gates, None)
