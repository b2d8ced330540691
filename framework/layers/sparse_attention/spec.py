from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.layers.mla.spec import LatentAttention
from framework.spec.caches import IndexKeys, Paged
from framework.spec.layer import Cost
from framework.spec.rope import Rope
from framework.spec.tensors import Projection, Shard, Vector, Weight

# As in the indexer's kernels, which the planner may not import.
PROGRAMS, ROOM, SPLIT_TOKENS, SPLITS = 256, 8, 128, 16
ENTRY_BYTES = 8  # of a list: a score and its position


def indexer_scratch_bytes(top_k: int) -> int:
    return (PROGRAMS * ROOM + SPLIT_TOKENS * (SPLITS - 1)) * top_k * ENTRY_BYTES


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Every rank holds all of it, and makes the same choice."""

    name: str
    hidden: int
    query_rank: int
    heads: int
    head_dim: int
    interleaved: bool  # its rope has the attention's frequencies, but its own pairs
    norm_eps: float
    rope: Rope | None = None  # if its frequencies differ too

    @property
    def query(self) -> Projection:
        return Projection(f"{self.name}.wq_b", self.heads * self.head_dim, self.query_rank)

    @property
    def key(self) -> Projection:
        return Projection(f"{self.name}.wk", self.head_dim, self.hidden)

    @property
    def key_norm(self) -> list[Vector]:
        return [Vector(f"{self.name}.k_norm.{part}", self.head_dim) for part in ("weight", "bias")]

    @property
    def head_weights(self) -> Projection:
        return Projection(f"{self.name}.weights_proj", self.heads, self.hidden, quantizable=False)

    def weights(self) -> Iterator[Weight]:
        yield from (self.query, self.key, self.head_weights)
        yield from self.key_norm


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    layer: ClassVar[str] = "framework.layers.sparse_attention.layer.SparseAttentionLayer"

    top_k: int
    indexer: Indexer | None  # None: it takes the choice of the last layer that has one

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from self.indexer.weights() if self.indexer else ()

    def caches(self, shard: Shard) -> dict[str, Paged]:
        caches = {self.name: replace(super().caches(shard)[self.name], top_k=self.top_k)}
        if indexer := self.indexer:
            keys = IndexKeys(heads=indexer.heads, kv_heads=1, head_dim=indexer.head_dim)
            caches[indexer.name] = keys
        return caches

    def cost(self, shard: Shard, context: int) -> Cost:
        width = 2 * self.latent_dim + self.rope_dim  # even prefills stay in the latent space
        flops = 2 * self.heads * width * min(context, self.top_k) // shard.size
        # The choice, as positions and as slots. An int32 counts as two values.
        workspace = super().cost(shard, context).workspace + 4 * self.top_k
        if self.indexer is None:
            return Cost(workspace=workspace, flops=flops)
        queries = self.indexer.query.outputs
        return Cost(
            workspace=workspace + queries + self.top_k * ENTRY_BYTES // 2,
            flops=flops + 2 * queries * context * (context >= self.top_k),
            scratch_bytes=indexer_scratch_bytes(self.top_k),
        )

    def adaptable(self) -> list[Projection]:
        indexers = list(self.indexer.weights()) if self.indexer else []
        return [projection for projection in super().adaptable() if projection not in indexers]

    @property
    def mechanisms(self) -> set[str]:
        return {"sparse"}

    @property
    def follows_on(self) -> bool:
        return self.indexer is None


@dataclass(frozen=True, kw_only=True)
class GatedSparseAttention(SparseAttention):
    """Each head has a sink, and the sigmoid of a projection multiplies its result."""

    layer: ClassVar[str] = "framework.layers.sparse_attention.layer.GatedSparseLayer"
    lacks: ClassVar[frozenset[str]] = frozenset({"deterministic", "lora"})

    @property
    def gate(self) -> Projection:
        name = f"{self.name}.linear_gate"
        return Projection(name, self.output.inputs, self.hidden, "outputs", self.heads)

    @property
    def sinks(self) -> Vector:
        return Vector(f"{self.name}.learnable_sink_param", self.heads, sections=(self.heads,))

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), self.gate, self.sinks)

    def cost(self, shard: Shard, context: int) -> Cost:
        cost = super().cost(shard, context)
        return replace(cost, workspace=cost.workspace + 2 * self.gate.outputs // shard.size)

    @property
    def mechanisms(self) -> set[str]:
        return super().mechanisms | {"sinks"}
