from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from framework.spec.tensors import Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Connection(ABC):
    """How a block reads its input from the streams, and writes its output back to them."""

    layer: ClassVar[str]  # the dotted name of its `ConnectionLayer`

    streams: int

    @abstractmethod
    def weights(self) -> Iterable[Weight]: ...


@dataclass(frozen=True, kw_only=True)
class HyperConnection(Connection):
    """Each token has its own gates, and may mix its streams by a doubly stochastic matrix."""

    layer: ClassVar[str] = "framework.layers.streams.layer.HyperConnectionLayer"

    name: str
    hidden: int
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's; 0: the streams do not mix
    magnitude: float = 0.0  # of its gates for writing then; 0: it only reads, as the last one does

    def weights(self) -> Iterator[Vector]:
        kinds = 3 if self.rounds else 2 if self.magnitude else 1  # reading, writing and mixing
        logits = self.streams * (self.streams + 2 if self.rounds else kinds)
        dims = (logits, self.streams * self.hidden)
        yield Vector(f"{self.name}_fn", logits, dims=dims, wide=True)
        yield Vector(f"{self.name}_base", logits)
        yield Vector(f"{self.name}_scale", kinds)


@dataclass(frozen=True, kw_only=True)
class MeanOfStreams(Connection):
    """It only reads, and so comes last."""

    layer: ClassVar[str] = "framework.layers.streams.layer.MeanLayer"

    def weights(self) -> Iterable[Weight]:
        return ()
