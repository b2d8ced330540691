from types import ModuleType
from typing import Protocol

from torch import Tensor

from framework.layers.base import Composite, Parameter
from framework.layers.context import Context
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer
from framework.layers.streams.spec import (
    AllStreams,
    GatedConnection,
    HyperConnection,
    MeanOfStreams,
)
from framework.weights.loader import Loadable
from partita_kernels.operands import Activations
from partita_kernels.streams.reference import Mixing


class ConnectionLayer(Loadable, Protocol):
    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        """From [tokens, streams, hidden]: the block's input, and then whatever `write` needs."""

    def write(self, streams: Tensor, partials: Tensor, *kept: Tensor) -> Tensor:
        """The new streams. The branch's `partials` are already summed over the ranks."""


class _WritesByGates(Composite):
    _kernels: ModuleType

    def write(self, streams: Tensor, partials: Tensor, *kept: Tensor) -> Tensor:
        written: Tensor = self._kernels.write(streams, partials, *kept)
        return written


class HyperConnectionLayer(_WritesByGates):
    def __init__(self, spec: HyperConnection, context: Context) -> None:
        self._kernels = context.ops.module("streams")
        self._mixing = Mixing(
            norm_eps=spec.norm_eps, eps=spec.eps, rounds=spec.rounds, magnitude=spec.magnitude
        )
        self.parts = parameters = [Parameter(context, vector) for vector in spec.weights()]
        self._weights = [parameter.values for parameter in parameters]

    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        found: tuple[Tensor, ...] = self._kernels.read(streams, *self._weights, self._mixing)
        return found


class GatedConnectionLayer(_WritesByGates):
    def __init__(self, spec: GatedConnection, context: Context) -> None:
        self._spec, self._kernels = spec, context.ops.module("streams")
        self._norm = NormLayer(spec.norm, context)
        self._down, self._up = Linear(context, *spec.down), Linear(context, spec.up)
        self.parts = (self._norm, self._down, self._up)

    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        normed = self._kernels.norm_streams(streams, self._norm.weight, self._spec.norm_eps)
        partials = self._down.partials(Activations(normed), precise=True)
        low_rank, *gates = self._kernels.activate(partials, streams, self._spec.rank)
        return self._kernels.mix(normed.view_as(streams), self._up(Activations(low_rank))), *gates


class AllStreamsLayer(Composite):
    def __init__(self, spec: AllStreams, context: Context) -> None:
        self.parts = ()

    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        return (streams.flatten(1),)

    def write(self, streams: Tensor, partials: Tensor, *kept: Tensor) -> Tensor:
        return streams + partials.view_as(streams)


class MeanLayer(Composite):
    def __init__(self, spec: MeanOfStreams, context: Context) -> None:
        self.parts = ()

    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        return (streams.mean(1),)
