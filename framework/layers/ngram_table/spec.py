from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from framework.spec.caches import State
from framework.spec.layer import Cost, LayerSpec
from framework.spec.tensors import Norm, Projection, Shard, TableShard, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding(LayerSpec):
    """Its input and its output are all the streams. Ranks split the table, and repeat the rest."""

    layer: ClassVar[str] = "framework.layers.ngram_table.layer.NgramLayer"
    reduces: ClassVar[bool] = True
    verifies_drafts: ClassVar[bool] = True
    lacks: ClassVar[frozenset[str]] = frozenset({"deterministic", "lora"})

    hidden: int
    streams: int
    order: int  # of the longest n-gram; also the distance between the convolution's taps
    sizes: tuple[int, ...]  # the rows of each head
    width: int  # of a row
    shards: int
    shard_rows: int
    eos: int
    taps: int
    norm_eps: float

    @property
    def table(self) -> list[TableShard]:
        name, shape = f"{self.name}.ple_embedding.ngram_embedding", (self.shard_rows, self.width)
        return [
            TableShard(f"{name}.shard_{index}", *shape, "vocabulary", quantizable=False)
            for index in range(self.shards)
        ]

    @property
    def hashes(self) -> list[Vector]:
        heads = len(self.sizes)
        sizes = {"layer_multipliers": self.order, "ngram_heads_vocab_sizes": heads}
        return [
            Vector(f"{self.name}.ple_embedding.{name}", size, integers=True, wide=True)
            for name, size in (sizes | {"ngram_heads_offsets": heads}).items()
        ]

    @property
    def projections(self) -> list[Projection]:
        inputs = len(self.sizes) * self.width
        return [
            Projection(f"{self.name}.{part}_proj", outputs, inputs, quantizable=False)
            for part, outputs in (("key", self.channels), ("value", self.hidden))
        ]

    @property
    def norms(self) -> list[Norm]:
        names = (f"{self.name}.norm_{part}" for part in ("query", "key", "conv"))
        return [Norm(name, self.channels, self.norm_eps, offset=1.0) for name in names]

    @property
    def convolution(self) -> Vector:
        name = f"{self.name}.conv1d.weight"
        return Vector(name, self.channels, taps=self.taps, dilation=self.order)

    @property
    def channels(self) -> int:
        return self.streams * self.hidden

    def weights(self) -> Iterator[Weight]:
        yield from (*self.table, *self.projections)
        yield from (*self.hashes, self.convolution)
        yield from self.norms

    def caches(self, shard: Shard) -> dict[str, State]:
        return {self.name: State((self.convolution.held_taps - 1, self.channels))}

    def cost(self, shard: Shard, context: int) -> Cost:
        embeddings = len(self.sizes) * self.width
        return Cost(workspace=embeddings + self.hidden + 5 * self.channels, set_aside=self.channels)

    @property
    def reads_token_ids(self) -> bool:
        return True
