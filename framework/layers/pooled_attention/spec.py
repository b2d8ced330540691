from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.layers.compressed_attention.spec import choice_cost
from framework.layers.mla.spec import LatentAttention
from framework.layers.sparse_attention.spec import Indexer
from framework.spec.caches import Lines, Paged
from framework.spec.layer import Cost
from framework.spec.tensors import Projection, Shard, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class PooledIndexer(Indexer):
    """It scores one key for each `group` tokens, which a softmax of their gates pools."""

    interleaved: bool = False  # nothing is rotated
    group: int
    top_k: int  # groups

    @property
    def query(self) -> Projection:
        return replace(super().query, quantizable=False)

    @property
    def key(self) -> Projection:
        return replace(super().key, quantizable=False)

    @property
    def gate(self) -> Projection:
        return replace(self.key, name=f"{self.name}.index_kpool_compress_gate")

    @property
    def gate_bias(self) -> Vector:
        name = f"{self.name}.index_kpool_compress_ape"
        return Vector(name, self.group, dims=(self.group, self.head_dim), wide=True)

    @property
    def inputs(self) -> str:
        """The cache in which the keys and gates of an unfinished group wait."""
        return f"{self.name}.inputs"

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from (self.gate, self.gate_bias)


@dataclass(frozen=True, kw_only=True)
class PooledAttention(LatentAttention):
    """A token also reads its own group, while that is unfinished."""

    layer: ClassVar[str] = "framework.layers.pooled_attention.layer.PooledAttentionLayer"
    lacks: ClassVar[frozenset[str]] = frozenset({"fp8_cache", "deterministic", "lora"})

    indexer: PooledIndexer

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from self.indexer.weights()

    def caches(self, shard: Shard) -> dict[str, Paged]:
        indexer = self.indexer
        return {
            self.name: Lines(head_dim=self.latent_dim, top_k=indexer.top_k * indexer.group),
            indexer.name: Lines(head_dim=indexer.head_dim, ratio=indexer.group),
            indexer.inputs: Lines(head_dim=indexer.head_dim, parts=2, window=indexer.group),
        }

    def cost(self, shard: Shard, context: int) -> Cost:
        indexer, latents = self.indexer, self.heads * self.latent_dim // shard.size
        choice = choice_cost(indexer.query.outputs, indexer.top_k, context // indexer.group)
        return replace(
            choice,
            workspace=choice.workspace + super().cost(shard, context).workspace + latents,
            flops=choice.flops + 4 * latents * min(context, indexer.top_k * indexer.group),
        )

    @property
    def least_page_size(self) -> int:
        return self.indexer.group

    @property
    def mechanisms(self) -> set[str]:
        return {"pooled"}
