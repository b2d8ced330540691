from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from framework.layers.mlp.spec import Activation
from framework.spec.layer import Cost, LayerSpec
from framework.spec.tensors import Norm, Projection, Shard, Weight


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddings(LayerSpec):
    """A prelude: (sqrt(width) * table[token] + norm(projection(embedding))) / sqrt(2)."""

    layer: ClassVar[str] = "framework.layers.per_layer.layer.EmbeddingsLayer"

    hidden: int
    width: int  # for each layer
    layers: int
    vocabulary: int
    norm_eps: float
    stand_in: int  # the token whose row a given embedding takes

    @property
    def table(self) -> Projection:
        name, columns = f"{self.name}.embed_tokens_per_layer", self.layers * self.width
        return Projection(name, self.vocabulary, columns, "vocabulary", quantizable=False)

    @property
    def projection(self) -> Projection:
        name = f"{self.name}.per_layer_model_projection"
        return Projection(name, self.layers * self.width, self.hidden, quantizable=False)

    @property
    def norm(self) -> Norm:
        # The model divides the norm's input by sqrt(hidden), which only eps can notice.
        name = f"{self.name}.per_layer_projection_norm"
        return Norm(name, self.width, self.norm_eps * self.hidden)

    def weights(self) -> Iterator[Weight]:
        yield from (self.table, self.projection, self.norm)

    def cost(self, shard: Shard, context: int) -> Cost:
        return Cost(workspace=3 * self.layers * self.width)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(LayerSpec):
    """projection(activation(gate(x)) * this layer's part of the `PerLayerEmbeddings`)"""

    layer: ClassVar[str] = "framework.layers.per_layer.layer.InputLayer"

    embeddings: PerLayerEmbeddings
    activation: Activation
    index: int = field(repr=False)  # so that start-up takes all these blocks for one kind

    @property
    def gate(self) -> Projection:
        name, sizes = f"{self.name}.per_layer_input_gate", self.embeddings
        return Projection(name, sizes.width, sizes.hidden, "outputs", quantizable=False)

    @property
    def projection(self) -> Projection:
        name, sizes = f"{self.name}.per_layer_projection", self.embeddings
        return Projection(name, sizes.hidden, sizes.width, "inputs", quantizable=False)

    def weights(self) -> Iterator[Weight]:
        yield from (self.gate, self.projection)

    def cost(self, shard: Shard, context: int) -> Cost:
        return self.embeddings.cost(shard, context)
