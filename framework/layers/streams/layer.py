from typing import Protocol

from torch import Tensor

from framework.layers.base import Composite, Parameter
from framework.layers.context import Context
from framework.layers.streams.spec import HyperConnection, MeanOfStreams
from framework.weights.loader import Loadable
from partita_kernels.streams.reference import Mixing


class ConnectionLayer(Loadable, Protocol):
    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        """From [tokens, streams, hidden]: the block's input, and then whatever `write` needs."""

    def write(self, streams: Tensor, partials: Tensor, *kept: Tensor) -> Tensor:
        """The new streams. The branch's `partials` are already summed over the ranks."""


class HyperConnectionLayer(Composite):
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

    def write(self, streams: Tensor, partials: Tensor, *kept: Tensor) -> Tensor:
        written: Tensor = self._kernels.write(streams, partials, *kept)
        return written


class MeanLayer(Composite):
    def __init__(self, spec: MeanOfStreams, context: Context) -> None:
        self.parts = ()

    def read(self, streams: Tensor) -> tuple[Tensor, ...]:
        return (streams.mean(1),)
