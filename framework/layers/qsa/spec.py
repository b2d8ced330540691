from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.layers.attention.spec import Attention
from framework.layers.block_sparse.spec import ChosenBlocks, partials_bytes
from framework.layers.compressed_attention.spec import choice_cost
from framework.spec.caches import Lines, Paged
from framework.spec.layer import Cost
from framework.spec.tensors import Norm, Projection, Shard, Weight


@dataclass(frozen=True, kw_only=True)
class QwenSparseAttention(Attention):
    """An index key is the mean of `group` tokens' keys. A token reads the best groups and its own
    unfinished one. Every rank holds the whole indexer, and makes the same choice."""

    layer: ClassVar[str] = "framework.layers.qsa.layer.QwenSparseLayer"
    lacks: ClassVar[frozenset[str]] = frozenset({"fp8_cache", "deterministic", "lora"})

    index_heads: int
    index_dim: int
    index_norm_eps: float
    group: int
    top_groups: int

    @property
    def index_name(self) -> str:
        return f"{self.name}.indexer"

    @property
    def index_inputs(self) -> str:
        """The cache in which the keys of an unfinished group wait."""
        return f"{self.index_name}.inputs"

    @property
    def index_projection(self) -> Projection:
        """The queries, and then the key."""
        name, outputs = f"{self.index_name}.index_qk_proj", (self.index_heads + 1) * self.index_dim
        return Projection(name, outputs, self.hidden, quantizable=False)

    @property
    def index_norms(self) -> list[Norm]:
        names = (f"{self.index_name}.{part}_layernorm" for part in "qk")
        return [Norm(name, self.index_dim, self.index_norm_eps, offset=1.0) for name in names]

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), self.index_projection, *self.index_norms)

    def caches(self, shard: Shard) -> dict[str, Paged]:
        dense = replace(super().caches(shard)[self.name], top_k=self.top_groups * self.group)
        return {
            self.name: ChosenBlocks(**vars(dense)),
            self.index_name: Lines(head_dim=self.index_dim, ratio=self.group),
            self.index_inputs: Lines(head_dim=self.index_dim, window=self.group),
        }

    def cost(self, shard: Shard, context: int) -> Cost:
        dense = super().cost(shard, min(context, self.top_groups * self.group))
        choice = choice_cost(self.index_projection.outputs, self.top_groups, context // self.group)
        partials = partials_bytes(self.heads // shard.size, self.head_dim)
        return Cost(
            workspace=dense.workspace + choice.workspace,
            flops=dense.flops + choice.flops,
            scratch_bytes=choice.scratch_bytes + partials,
        )

    @property
    def least_page_size(self) -> int:
        return self.group

    @property
    def mechanisms(self) -> set[str]:
        return {"pooled"}
