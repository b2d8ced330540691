from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from framework.spec.caches import LatentHead, Paged
from framework.spec.layer import Cost, LayerSpec
from framework.spec.rope import QueryScale, Rope
from framework.spec.tensors import Norm, Projection, Shard, Weight

EXPANDED_KEYS, EXPANDED_HEADS = 65536, 16  # at once, as in the kernels


@dataclass(frozen=True, kw_only=True)
class LatentAttention(LayerSpec):
    layer: ClassVar[str] = "framework.layers.mla.layer.LatentAttentionLayer"
    may_mix_formats: ClassVar[bool] = True
    soft_cap: ClassVar[None] = None

    hidden: int
    heads: int
    query_rank: int | None  # None: queries come straight from the hidden state
    latent_dim: int
    plain_dim: int  # the part of a query or key that is not rotated
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    norm_eps: float
    bias: bool = False
    query_scale: QueryScale | None = None

    @property
    def query_down(self) -> Projection | None:
        if self.query_rank is None:
            return None
        return Projection(f"{self.name}.q_a_proj", self.query_rank, self.hidden, bias=self.bias)

    @property
    def query_norm(self) -> Norm | None:
        if self.query_rank is None:
            return None
        return Norm(f"{self.name}.q_a_layernorm", self.query_rank, self.norm_eps)

    @property
    def query(self) -> Projection:
        name = f"{self.name}.q_b_proj" if self.query_rank else f"{self.name}.q_proj"
        outputs = self.heads * (self.plain_dim + self.rope_dim)
        return Projection(name, outputs, self.query_rank or self.hidden, "outputs", self.heads)

    @property
    def latent_down(self) -> Projection:
        outputs = self.latent_dim + self.rope_dim
        return Projection(f"{self.name}.kv_a_proj_with_mqa", outputs, self.hidden, bias=self.bias)

    @property
    def latent_norm(self) -> Norm:
        return Norm(f"{self.name}.kv_a_layernorm", self.latent_dim, self.norm_eps)

    @property
    def latent_up(self) -> Projection:
        outputs = self.heads * (self.plain_dim + self.value_dim)
        # Decoding multiplies by its halves head by head, so it is held unquantised. Prefill uses
        # the same values, and a token's result does not depend on which path it took.
        name = f"{self.name}.kv_b_proj"
        return Projection(name, outputs, self.latent_dim, "outputs", self.heads, quantizable=False)

    @property
    def output(self) -> Projection:
        inputs = self.heads * self.value_dim
        return Projection(
            f"{self.name}.o_proj", self.hidden, inputs, "inputs", self.heads, self.bias
        )

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.query_down, self.query_norm))
        yield from (self.query, self.latent_down, self.latent_norm, self.latent_up, self.output)

    def caches(self, shard: Shard) -> dict[str, Paged]:
        head = LatentHead(self.plain_dim, self.rope_dim, self.value_dim)
        heads = self.heads // shard.size
        return {self.name: Paged(heads=heads, kv_heads=1, head_dim=self.latent_dim, latent=head)}

    def cost(self, shard: Shard, context: int) -> Cost:
        key_dim = self.plain_dim + self.rope_dim
        heads = min(self.heads // shard.size, EXPANDED_HEADS)
        expanded = heads * (self.plain_dim + self.value_dim) + self.rope_dim
        return Cost(
            workspace=2 * self.heads * (self.latent_dim + key_dim) // shard.size,
            flops=2 * self.heads * (key_dim + self.value_dim) * context // shard.size,
            scratch_bytes=2 * min(context, EXPANDED_KEYS) * expanded,
        )

    def fused(self) -> Iterator[list[str]]:
        yield [(self.query_down or self.query).name, self.latent_down.name]

    def adaptable(self) -> list[Projection]:
        return self._quantizable()

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def attention(self) -> Self:
        return self

    def cached_values(self, shard: Shard) -> int:
        return self.latent_dim + self.rope_dim
