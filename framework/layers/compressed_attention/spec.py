from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from framework.layers.sparse_attention.spec import ENTRY_BYTES, indexer_scratch_bytes
from framework.spec.caches import Lines
from framework.spec.layer import Cost, LayerSpec
from framework.spec.rope import Rope
from framework.spec.tensors import Norm, Projection, Shard, Vector, Weight


def choice_cost(queries: int, top_k: int, entries: int) -> Cost:
    """Of an indexer whose heads together are `queries` wide."""
    return Cost(
        workspace=2 * queries + top_k * (4 + ENTRY_BYTES) // 2,
        flops=2 * queries * entries * (entries > top_k),
        scratch_bytes=indexer_scratch_bytes(top_k),
    )


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """Pools every `ratio` tokens into one entry. Every rank holds all of it.

    The tokens of an unfinished group wait in a window of their own. Unlike a `State`, that can
    be rewound, so drafts and prefix hits need nothing special.
    """

    name: str
    hidden: int
    dim: int
    ratio: int
    overlaps: bool  # an entry also pools the group before its own
    norm_eps: float

    @property
    def series(self) -> int:
        return 1 + self.overlaps

    @property
    def projections(self) -> list[Projection]:
        """To a token's values, and to their gates."""
        sizes = (self.series * self.dim, self.hidden)
        return [Projection(f"{self.name}.{p}", *sizes, quantizable=False) for p in ("wkv", "wgate")]

    @property
    def bias(self) -> Vector:
        dims = (self.ratio, self.series * self.dim)
        return Vector(f"{self.name}.ape", self.ratio, dims=dims, wide=True)

    @property
    def norm(self) -> Norm:
        return Norm(f"{self.name}.norm", self.dim, self.norm_eps)

    @property
    def inputs(self) -> str:
        return f"{self.name}.inputs"

    def weights(self) -> Iterator[Weight]:
        yield from self.projections
        yield from (self.bias, self.norm)

    def caches(self, top_k: int | None = None) -> dict[str, Lines]:
        return {
            self.name: Lines(head_dim=self.dim, ratio=self.ratio, top_k=top_k),
            self.inputs: Lines(
                head_dim=self.dim, parts=2 * self.series, window=self.series * self.ratio
            ),
        }


@dataclass(frozen=True, kw_only=True)
class EntryIndexer:
    """Chooses the `top_k` entries that a token reads, by small entries of its own."""

    name: str
    query_rank: int
    heads: int
    top_k: int
    compressor: Compressor

    @property
    def query(self) -> Projection:
        return Projection(f"{self.name}.wq_b", self.heads * self.compressor.dim, self.query_rank)

    @property
    def head_weights(self) -> Projection:
        name = f"{self.name}.weights_proj"
        return Projection(name, self.heads, self.compressor.hidden, quantizable=False)

    def weights(self) -> Iterator[Weight]:
        yield from (self.query, self.head_weights, *self.compressor.weights())


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(LayerSpec):
    """All heads share one vector a token, which is both key and value."""

    layer: ClassVar[str] = "framework.layers.compressed_attention.layer.CompressedAttentionLayer"
    may_mix_formats: ClassVar[bool] = True
    soft_cap: ClassVar[None] = None
    lacks: ClassVar[frozenset[str]] = frozenset({"fp8_cache", "deterministic", "lora"})

    hidden: int
    heads: int
    head_dim: int
    query_rank: int
    groups: int  # of heads, each with its own first matrix of the output
    group_rank: int
    window: int
    rope: Rope  # it rotates the trailing channels
    norm_eps: float
    compressor: Compressor | None = None
    indexer: EntryIndexer | None = None

    @property
    def down(self) -> tuple[Projection, Projection]:
        """To the low-rank queries, and to the token's key."""
        return (
            Projection(f"{self.name}.wq_a", self.query_rank, self.hidden),
            Projection(f"{self.name}.wkv", self.head_dim, self.hidden),
        )

    @property
    def norms(self) -> tuple[Norm, Norm]:
        return (
            Norm(f"{self.name}.q_norm", self.query_rank, self.norm_eps),
            Norm(f"{self.name}.kv_norm", self.head_dim, self.norm_eps),
        )

    @property
    def query(self) -> Projection:
        outputs = self.heads * self.head_dim
        return Projection(f"{self.name}.wq_b", outputs, self.query_rank, "outputs", self.heads)

    @property
    def sinks(self) -> Vector:
        return Vector(f"{self.name}.attn_sink", self.heads, sections=(self.heads,))

    @property
    def group_outputs(self) -> Projection:
        """The groups' matrices, one below the other."""
        sizes = (self.groups * self.group_rank, self.heads // self.groups * self.head_dim)
        return Projection(f"{self.name}.wo_a", *sizes, "outputs", self.groups)

    @property
    def output(self) -> Projection:
        inputs = self.groups * self.group_rank
        return Projection(f"{self.name}.wo_b", self.hidden, inputs, "inputs", self.groups)

    def weights(self) -> Iterator[Weight]:
        yield from (*self.down, *self.norms, self.query, self.sinks)
        yield from (self.group_outputs, self.output)
        yield from self.compressor.weights() if self.compressor else ()
        yield from self.indexer.weights() if self.indexer else ()

    def caches(self, shard: Shard) -> dict[str, Lines]:
        caches = {self.name: Lines(head_dim=self.head_dim, window=self.window)}
        if self.compressor:
            caches |= self.compressor.caches(self.indexer.top_k if self.indexer else None)
        return caches | (self.indexer.compressor.caches() if self.indexer else {})

    def cost(self, shard: Shard, context: int) -> Cost:
        queries, indexer = self.query.outputs // shard.size, self.indexer
        workspace = 3 * queries + 2 * self.output.inputs // shard.size + 4 * self.head_dim
        entries = context // self.compressor.ratio if self.compressor else 0
        keys = min(context, self.window) + min(entries, indexer.top_k if indexer else entries)
        if indexer is None:
            return Cost(workspace=workspace, flops=4 * queries * keys)
        choice = choice_cost(indexer.query.outputs, indexer.top_k, entries)
        return replace(
            choice, workspace=workspace + choice.workspace, flops=4 * queries * keys + choice.flops
        )

    def fused(self) -> Iterator[list[str]]:
        yield [projection.name for projection in self.down]

    @property
    def least_page_size(self) -> int:
        """The indexer's kernels take pages of whole entries."""
        return self.indexer.compressor.ratio if self.indexer else 1

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def mechanisms(self) -> set[str]:
        return {"compressed"}

    @property
    def attention(self) -> Self:
        return self
