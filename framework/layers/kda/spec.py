from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from framework.layers.recurrent.spec import Recurrence
from framework.spec.layer import Cost
from framework.spec.tensors import Projection, Shard, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class KimiDelta(Recurrence):
    layer: ClassVar[str] = "framework.layers.kda.layer.KimiDeltaLayer"
    batch_invariant: ClassVar[bool] = False

    floor: float  # of a token's log decay

    @property
    def inputs(self) -> list[Projection]:
        return [self._input(f"{part}_proj", self.keys) for part in "qkv"]

    @property
    def gates(self) -> list[Projection]:
        """The low-rank halves of the decay and of the output's gate; then each head's beta."""
        sizes = (self.key_dim, self.hidden)
        halves = [Projection(f"{self.name}.{p}_a_proj", *sizes, quantizable=False) for p in "fg"]
        return [*halves, self._input("b_proj", self.heads, quantizable=False)]

    @property
    def gates_up(self) -> list[Projection]:
        """The other halves of those two."""
        wide = (self._input(f"{part}_b_proj", self.keys, quantizable=False) for part in "fg")
        return [replace(projection, inputs=self.key_dim) for projection in wide]

    @property
    def output(self) -> Projection:
        return replace(super().output, name=f"{self.name}.o_proj")

    @property
    def convolution(self) -> list[Vector]:
        return [self._vector(f"{part}_conv1d.weight", self.keys, taps=self.taps) for part in "qkv"]

    @property
    def decay(self) -> list[Vector]:
        return [self._vector("A_log", self.heads), self._vector("dt_bias", self.keys)]

    @property
    def norm(self) -> Vector:
        return Vector(f"{self.name}.o_norm.weight", self.value_dim)

    def weights(self) -> Iterator[Weight]:
        yield from (*self.inputs, *self.gates, *self.gates_up, self.output)
        yield from (*self.convolution, *self.decay, self.norm)

    def cost(self, shard: Shard, context: int) -> Cost:
        return replace(
            super().cost(shard, context),
            workspace=11 * self.keys // shard.size,
            set_aside=(4 * self.keys + self.heads) // shard.size,
        )

    def fused(self) -> Iterator[list[str]]:
        yield [projection.name for projection in self.inputs]
