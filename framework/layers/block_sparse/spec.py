from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.layers.attention.spec import Attention
from framework.spec.caches import IndexKeys, Paged
from framework.spec.layer import Cost
from framework.spec.tensors import Norm, Projection, Shard, Weight

# As in the kernels, which the planner may not import.
SPLITS, FEW_TOKENS, SPLITS_OF_FEW = 8, 32, 64
SPLIT_TOKENS, PARTS = 64, 8
ENTRY_BYTES = 8  # of a list: a score and its block


def partials_bytes(heads: int, head_dim: int) -> int:
    """Of the float32 results and log sums of a small step, whose blocks are split."""
    return SPLIT_TOKENS * PARTS * heads * (head_dim + 1) * 4


@dataclass(frozen=True, kw_only=True)
class ChosenBlocks(Paged):
    """Keys and values that the layer's own kernels read."""

    attended: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class BlockSparseAttention(Attention):
    """Each KV head has an index query of its own, and all of them score one index key a token."""

    layer: ClassVar[str] = "framework.layers.block_sparse.layer.BlockSparseLayer"

    index_dim: int
    index_norm_eps: float
    block: int  # tokens
    top_blocks: int
    local_blocks: int  # so many of the top blocks are always the latest

    @property
    def index_name(self) -> str:
        return f"{self.name}.index"

    @property
    def index_projections(self) -> tuple[Projection, Projection]:
        name, heads, dim = self.index_name, self.kv_heads, self.index_dim
        queries = Projection(f"{name}_q_proj", heads * dim, self.hidden, "outputs", heads)
        return queries, Projection(f"{name}_k_proj", dim, self.hidden)

    @property
    def index_norms(self) -> list[Norm]:
        names = (f"{self.index_name}_{part}_norm" for part in "qk")
        return [Norm(n, self.index_dim, self.index_norm_eps, self.qk_norm_offset) for n in names]

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), *self.index_projections, *self.index_norms)

    def caches(self, shard: Shard) -> dict[str, Paged]:
        dense = replace(super().caches(shard)[self.name], top_k=self.top_blocks * self.block)
        return {
            self.name: ChosenBlocks(**vars(dense)),
            self.index_name: IndexKeys(heads=dense.kv_heads, kv_heads=1, head_dim=self.index_dim),
        }

    def cost(self, shard: Shard, context: int) -> Cost:
        cache, read = self.caches(shard)[self.name], self.top_blocks * self.block
        dense, queries = super().cost(shard, min(context, read)), cache.kv_heads * self.index_dim
        blocks = cache.kv_heads * self.top_blocks
        # Lists and the choice are counted in values of two bytes.
        choosing = blocks * (SPLITS * ENTRY_BYTES // 2 + 2)
        more_lists = FEW_TOKENS * (SPLITS_OF_FEW - SPLITS) * blocks * ENTRY_BYTES
        return Cost(
            workspace=dense.workspace + 2 * queries + self.index_dim + choosing,
            flops=dense.flops + 2 * queries * context * (context >= read),
            scratch_bytes=more_lists + partials_bytes(cache.heads, self.head_dim),
        )

    def fused(self) -> Iterator[list[str]]:
        yield from super().fused()
        yield [projection.name for projection in self.index_projections]

    def adaptable(self) -> list[Projection]:
        return [each for each in super().adaptable() if each not in self.index_projections]

    @property
    def mechanisms(self) -> set[str]:
        return {"sparse"}
