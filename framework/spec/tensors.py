"""Checkpoint tensors, and how each is split over ranks."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from framework.arithmetic import cdiv

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's place among the `size` ranks that split a layer."""

    rank: int = 0
    size: int = 1

    def span(self, length: int, units: int) -> range:
        """This rank's part of `length`, cut between `units`. Fewer units than ranks repeat."""
        unit = length // units
        first = self.rank * units // self.size
        return range(first * unit, (first + max(1, units // self.size)) * unit)


def _pieces(sections: tuple[int, ...], repeats: int, shard: Shard) -> list[range]:
    """A rank's part of each section, where each is stored in `repeats` parts that take turns."""
    starts, turn = list(accumulate(sections, initial=0)), sum(sections) // repeats
    pieces = []
    for start, size in zip(starts, sections, strict=False):
        if repeats == 1:
            own = shard.span(size, size)
            pieces.append(range(start + own.start, start + own.stop))
            continue
        firsts = (start // repeats + at * turn for at in shard.span(repeats, repeats))
        pieces += (range(first, first + size // repeats) for first in firsts)
    return pieces


@dataclass(frozen=True, slots=True)
class Projection:
    """The matrix `<name>.weight`, of shape [outputs, inputs]."""

    name: str
    outputs: int
    inputs: int
    split: Literal["outputs", "inputs", "vocabulary"] | None = None  # None: whole on every rank
    heads: int | None = None  # a split falls between heads
    bias: bool = False
    quantizable: bool = True
    sections: tuple[int, ...] = ()  # the outputs of several matrices that are stored as one
    by_head: bool = False  # they are stored head by head, and held section by section

    def pieces(self, shard: Shard) -> list[range]:
        """The stored rows that a rank holds, in its order. They are as many as its `rows`."""
        if not self.sections:
            return [self.rows(shard)]
        return _pieces(self.sections, self.heads if self.heads and self.by_head else 1, shard)

    def rows(self, shard: Shard) -> range:
        if self.split == "vocabulary":
            share = cdiv(self.outputs, shard.size)
            return range(self.outputs)[shard.rank * share : (shard.rank + 1) * share]
        if self.split == "outputs":
            return shard.span(self.outputs, self.heads or self.outputs)
        return range(self.outputs)

    def columns(self, shard: Shard) -> range:
        if self.split == "inputs":
            return shard.span(self.inputs, self.heads or self.inputs)
        return range(self.inputs)

    def divides(self, ranks: int) -> bool:
        """Whether `ranks` ranks can take equal parts."""
        if self.split == "inputs":
            return (self.heads or self.inputs) % ranks == 0
        if self.split == "outputs":
            repeats = self.heads is not None and ranks % self.heads == 0
            return repeats or (self.heads or self.outputs) % ranks == 0
        return True


@dataclass(frozen=True, slots=True)
class TableShard(Projection):
    """Some of a large table's rows, which are looked up. A quantised model holds them in FP8 with a
    scale for each row, whatever its format. A checkpoint may store one scale for all shards."""

    @property
    def table(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm that scales by `offset + <name>.weight`. Whole on every rank."""

    name: str
    size: int
    eps: float
    offset: float = 0.0


@dataclass(frozen=True, slots=True)
class Vector:
    """The tensor `name`, kept in float32."""

    name: str
    size: int
    integers: bool = False  # as stored
    sections: tuple[int, ...] = ()  # each is split over the ranks; none: whole on every rank
    taps: int | None = None  # of a depthwise convolution's weight
    dims: tuple[int, ...] | None = None  # of a table, which is kept whole and in the model's dtype
    wide: bool = False  # with `dims`, 4 bytes a value instead; without, `integers` take 8
    dilation: int = 1  # a dilated convolution is held as a longer one, with zeros between its taps

    @property
    def held_taps(self) -> int:
        return (self.taps - 1) * self.dilation + 1 if self.taps else 1

    @property
    def shape(self) -> tuple[int, ...]:
        if self.dims is not None:
            return self.dims
        return (self.size, 1, self.taps) if self.taps else (self.size,)

    def pieces(self, shard: Shard) -> list[range]:
        return _pieces(self.sections, 1, shard) if self.sections else [range(self.size)]


Weight = Projection | Norm | Vector


def tensor_names(weight: Weight) -> list[str]:
    """As a trainer knows them. Scales count as part of their matrix."""
    if isinstance(weight, Vector):
        return [weight.name]
    has_bias = isinstance(weight, Projection) and weight.bias
    return [f"{weight.name}.weight", *[f"{weight.name}.bias"] * has_bias]
