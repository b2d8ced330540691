from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from framework.spec.caches import State
from framework.spec.layer import Cost, LayerSpec
from framework.spec.tensors import Projection, Shard, Vector, Weight

StateType = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class Recurrence(LayerSpec):
    """A projection, a causal convolution, a matrix of state for each head, and a gated norm.

    Ranks split it by key heads. `partita_kernels.recurrent.interface` has the equations.
    """

    verifies_drafts: ClassVar[bool] = True
    batch_invariant: ClassVar[bool] = True

    hidden: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm_eps: float
    state_type: StateType = "float32"

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def output(self) -> Projection:
        name = f"{self.name}.out_proj"
        return Projection(name, self.hidden, self.values, "inputs", self.key_heads)

    @property
    def decay(self) -> list[Vector]:
        return [self._vector("A_log", self.heads), self._vector("dt_bias", self.heads)]

    def caches(self, shard: Shard) -> dict[str, State]:
        matrices = (self.heads // shard.size, self.value_dim, self.key_dim)
        history = (self.taps - 1, (2 * self.keys + self.values) // shard.size)
        return {self.name: State(matrices, self.state_type), f"{self.name}.conv1d": State(history)}

    def cost(self, shard: Shard, context: int) -> Cost:
        chunk_matrices = 2 * 64 * self.heads
        return Cost(
            workspace=(4 * self.keys + 5 * self.values + chunk_matrices) // shard.size,
            flops=8 * self.values * self.key_dim // shard.size,
            set_aside=(2 * self.keys + self.values + 2 * self.heads) // shard.size,
        )

    def _vector(self, name: str, *sections: int, taps: int | None = None) -> Vector:
        return Vector(f"{self.name}.{name}", sum(sections), sections=sections, taps=taps)

    def _input(
        self, name: str, *sections: int, quantizable: bool = True, by_head: bool = False
    ) -> Projection:
        return Projection(
            f"{self.name}.{name}",
            sum(sections),
            self.hidden,
            split="outputs",
            heads=self.key_heads,
            quantizable=quantizable,
            sections=sections,
            by_head=by_head,
        )


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Recurrence):
    layer: ClassVar[str] = "framework.layers.recurrent.layer.GatedDeltaLayer"

    packed: bool = False  # its projections are stored as two matrices, key head by key head

    @property
    def inputs(self) -> list[Projection]:
        """Queries, keys and values; then the output's gate."""
        qkv = (self.keys, self.keys, self.values)
        if self.packed:
            return [self._input("in_proj_qkvz", *qkv, self.values, by_head=True)]
        return [self._input("in_proj_qkv", *qkv), self._input("in_proj_z", self.values)]

    @property
    def gates(self) -> list[Projection]:
        """Each head's beta, then its step."""
        heads = self.heads
        if self.packed:
            return [self._input("in_proj_ba", heads, heads, quantizable=False, by_head=True)]
        return [self._input(f"in_proj_{part}", heads, quantizable=False) for part in "ba"]

    @property
    def convolution(self) -> list[Vector]:
        return [self._vector("conv1d.weight", self.keys, self.keys, self.values, taps=self.taps)]

    @property
    def norm(self) -> Vector:
        return Vector(f"{self.name}.norm.weight", self.value_dim)

    def weights(self) -> Iterator[Weight]:
        yield from (*self.inputs, *self.gates, self.output)
        yield from (*self.convolution, *self.decay, self.norm)

    def fused(self) -> Iterator[list[str]]:
        yield [projection.name for projection in self.inputs]


@dataclass(frozen=True, kw_only=True)
class SigmoidGatedDelta(GatedDelta):
    """A sigmoid gates its output, in the place of the SiLU."""

    layer: ClassVar[str] = "framework.layers.recurrent.layer.SigmoidGatedDeltaLayer"


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrence):
    """Its groups are the key heads, and its B, C and x the keys, queries and values."""

    layer: ClassVar[str] = "framework.layers.recurrent.layer.Mamba2Layer"

    convolution_bias: bool = True

    @property
    def inputs(self) -> list[Projection]:
        """The output's gate; values, keys and queries; and each head's step."""
        return [self._input("in_proj", self.values, self.values, self.keys, self.keys, self.heads)]

    @property
    def convolution(self) -> list[Vector]:
        channels = (self.values, self.keys, self.keys)
        weight = self._vector("conv1d.weight", *channels, taps=self.taps)
        return [weight, self._vector("conv1d.bias", *channels)][: 1 + self.convolution_bias]

    @property
    def decay(self) -> list[Vector]:
        return [*super().decay, self._vector("D", self.heads)]

    @property
    def norm(self) -> Vector:
        return self._vector("norm.weight", self.values)

    def weights(self) -> Iterator[Weight]:
        yield from (*self.inputs, self.output)
        yield from (*self.convolution, *self.decay, self.norm)
