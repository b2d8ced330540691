from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from framework.spec.tensors import Norm, Projection, Vector, Weight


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
    rounds: int  # Sinkhorn iterations; 0: the streams do not mix
    magnitude: float = 0.0  # of the write gates, if the streams do not mix; 0: it only reads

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


@dataclass(frozen=True, kw_only=True)
class GatedConnection(Connection):
    """Each stream has a norm, and a low-rank gate on every channel. The block needs no norm."""

    layer: ClassVar[str] = "framework.layers.streams.layer.GatedConnectionLayer"

    name: str
    hidden: int
    rank: int
    norm_eps: float
    writes: bool  # False: it only reads, and so comes last

    @property
    def norm(self) -> Norm:
        return Norm(f"{self.name}.hc_norm", self.streams * self.hidden, self.norm_eps, offset=1.0)

    @property
    def down(self) -> list[Projection]:
        """To the low rank, and to the gates for writing."""
        outputs = {"input_mix_weight_down": self.rank, "block_inject_weight": self.streams}
        return [
            Projection(f"{self.name}.{name}", size, self.norm.size, quantizable=False)
            for name, size in outputs.items()
        ][: 1 + self.writes]

    @property
    def up(self) -> Projection:
        name = f"{self.name}.input_mix_weight_up"
        return Projection(name, self.norm.size, self.rank, quantizable=False)

    def weights(self) -> Iterable[Weight]:
        return (self.norm, *self.down, self.up)


@dataclass(frozen=True, kw_only=True)
class AllStreams(Connection):
    """The block reads the streams side by side, and its output adds to them in that form."""

    layer: ClassVar[str] = "framework.layers.streams.layer.AllStreamsLayer"

    def weights(self) -> Iterable[Weight]:
        return ()
