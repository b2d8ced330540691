from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from framework.spec.caches import Paged
from framework.spec.layer import Cost, LayerSpec
from framework.spec.rope import QueryScale, Rope
from framework.spec.tensors import Norm, Projection, Shard, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Attention(LayerSpec):
    layer: ClassVar[str] = "framework.layers.attention.layer.AttentionLayer"

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    query_scale: QueryScale | None = None
    value_dim: int | None = None  # if less than `head_dim`
    keys_as_values: bool = False  # there is no v_proj: values are k_proj's, before norm and rope
    # The family multiplies values by this before it caches them; here the block's gain does it.
    deferred_value_gain: float = 1.0
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: queries and keys are not normed
    qk_norm_offset: float = 0.0
    qk_norm_weights: bool = True
    value_norm: bool = False  # one without weights, and with `qk_norm_eps`
    gated: bool = False  # in q_proj, each head's query is followed by a sigmoid gate on its result
    window: int | None = None  # a token sees itself and the `window - 1` before it
    chunked: bool = False  # it sees back only to the last multiple of `window`
    soft_cap: float | None = None
    sinks: bool = False  # each head has a learned logit that joins the softmax, with no value
    inputs: int | None = None  # of queries, keys and values, if that is not `hidden`
    kv_source: str | None = None  # an earlier layer whose KV it reads, having none of its own

    @property
    def qkv(self) -> tuple[Projection, ...]:
        parts = [
            ("q", self.heads, self.head_dim * (1 + self.gated)),
            ("k", self.kv_heads, self.head_dim),
            ("v", self.kv_heads, self.value_dim or self.head_dim),
        ]
        return tuple(
            Projection(
                f"{self.name}.{part}_proj",
                heads * width,
                self.inputs or self.hidden,
                split="outputs",
                heads=heads,
                bias=self.qkv_bias,
            )
            for part, heads, width in parts[: 1 if self.kv_source else 3 - self.keys_as_values]
        )

    @property
    def qk_norms(self) -> tuple[Norm, ...]:
        if self.qk_norm_eps is None or not self.qk_norm_weights:
            return ()
        parts = "q" if self.kv_source else "qk"
        names = (f"{self.name}.{part}_norm" for part in parts)
        return tuple(Norm(n, self.head_dim, self.qk_norm_eps, self.qk_norm_offset) for n in names)

    @property
    def sink_logits(self) -> Vector | None:
        logits = Vector(f"{self.name}.sinks", self.heads, sections=(self.heads,))
        return logits if self.sinks else None

    @property
    def output(self) -> Projection:
        inputs = self.heads * (self.value_dim or self.head_dim)
        return Projection(
            f"{self.name}.o_proj", self.hidden, inputs, "inputs", self.heads, self.output_bias
        )

    def weights(self) -> Iterator[Weight]:
        yield from (*self.qkv, self.output)
        yield from filter(None, (*self.qk_norms, self.sink_logits))

    def caches(self, shard: Shard) -> dict[str, Paged]:
        cache = Paged(
            heads=self.heads // shard.size,
            kv_heads=max(1, self.kv_heads // shard.size),
            head_dim=self.head_dim,
            value_dim=self.value_dim,
            window=self.window,
            shared_with=self.kv_source,
        )
        return {self.name: cache}

    def cost(self, shard: Shard, context: int) -> Cost:
        seen = min(context, self.window or context)
        widths = self.head_dim + (self.value_dim or self.head_dim)
        projected_heads = self.heads * (1 + self.gated) + self.kv_heads
        return Cost(
            workspace=2 * projected_heads * self.head_dim // shard.size,
            flops=2 * self.heads * widths * seen // shard.size,
        )

    def fused(self) -> Iterator[list[str]]:
        yield [projection.name for projection in self.qkv]

    def adaptable(self) -> list[Projection]:
        return self._quantizable()

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def mechanisms(self) -> set[str]:
        used = {"sinks": self.sinks, "chunks": self.chunked, "narrow_values": self.value_dim}
        return {name for name, value in used.items() if value}

    @property
    def attention(self) -> Self:
        return self

    def cached_values(self, shard: Shard) -> int:
        """Values that one token adds to one rank's KV cache."""
        return 0 if self.kv_source else self.caches(shard)[self.name].token_values


@dataclass(frozen=True, kw_only=True)
class FusedAttention(Attention):
    """Queries, keys and values are stored as one matrix, so `tp` must divide the KV heads."""

    @property
    def qkv(self) -> tuple[Projection, ...]:
        parts = super().qkv
        sections, name = tuple(part.outputs for part in parts), f"{self.name}.qkv_proj"
        return (replace(parts[-1], name=name, outputs=sum(sections), sections=sections),)

    @property
    def output(self) -> Projection:
        return replace(super().output, heads=self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class OutputGatedAttention(Attention):
    """The heads' results are multiplied by the sigmoid of a projection of its own."""

    layer: ClassVar[str] = "framework.layers.attention.variants.OutputGatedLayer"

    @property
    def gate(self) -> Projection:
        name = f"{self.name}.gate_proj"
        return Projection(name, self.output.inputs, self.hidden, "outputs", self.heads)

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), self.gate)


@dataclass(frozen=True, kw_only=True)
class WideNormAttention(Attention):
    """One norm spans the queries of all heads, and another their keys."""

    layer: ClassVar[str] = "framework.layers.attention.variants.WideNormLayer"

    wide_norm_eps: float

    @property
    def wide_norms(self) -> tuple[Norm, ...]:
        return tuple(
            Norm(part.name.removesuffix("proj") + "norm", part.outputs, self.wide_norm_eps)
            for part in self.qkv[:2]
        )

    def weights(self) -> Iterator[Weight]:
        yield from (*super().weights(), *self.wide_norms)
