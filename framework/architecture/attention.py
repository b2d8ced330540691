"""The two kinds of attention: grouped-query, and DeepSeek's multi-head latent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from framework.architecture.rope import Rope
from framework.architecture.tensors import Norm, Projection, Shard, Weight


@dataclass(frozen=True, kw_only=True)
class Attention:
    layer: ClassVar[str] = "framework.layers.attention.AttentionLayer"

    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: queries and keys are not normed
    window: int | None = None  # a token sees itself and the `window - 1` before it
    soft_cap: float | None = None
    inputs: int | None = None  # of queries, keys and values, if that is not `hidden`

    @property
    def qkv(self) -> tuple[Projection, ...]:
        return tuple(
            Projection(
                f"{self.name}.{part}_proj",
                heads * self.head_dim,
                self.inputs or self.hidden,
                split="outputs",
                heads=heads,
                bias=self.qkv_bias,
            )
            for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads))
        )

    @property
    def qk_norms(self) -> tuple[Norm, ...]:
        if self.qk_norm_eps is None:
            return ()
        return tuple(Norm(f"{self.name}.{x}_norm", self.head_dim, self.qk_norm_eps) for x in "qk")

    @property
    def output(self) -> Projection:
        inputs = self.heads * self.head_dim
        return Projection(
            f"{self.name}.o_proj", self.hidden, inputs, "inputs", self.heads, self.output_bias
        )

    def weights(self) -> Iterator[Weight]:
        yield from (*self.qkv, self.output)
        yield from self.qk_norms

    def cached_values(self, shard: Shard) -> int:
        """Values that one token adds to one rank's KV cache."""
        return 2 * max(1, self.kv_heads // shard.size) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    layer: ClassVar[str] = "framework.layers.latent_attention.LatentAttentionLayer"

    name: str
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

    def cached_values(self, shard: Shard) -> int:
        return self.latent_dim + self.rope_dim
