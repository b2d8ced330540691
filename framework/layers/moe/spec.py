from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from framework.layers.mlp.spec import Activation, Mlp
from framework.spec.layer import Cost, LayerSpec
from framework.spec.tensors import Projection, Shard, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How router logits become `top_k` experts and their weights."""

    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False  # the chosen weights sum to one
    scale: float = 1.0
    logit_gain: float = 1.0
    weighs_inputs: bool = False  # the one chosen expert's input is weighted, and not its output
    groups: int = 1
    top_groups: int = 1
    group_score_terms: int = 1  # a group is ranked by the sum of its best one or two experts


@dataclass(frozen=True, kw_only=True)
class Moe(LayerSpec):
    layer: ClassVar[str] = "framework.layers.moe.layer.MoeLayer"

    hidden: int
    width: int
    experts: int
    activation: Activation
    routing: Routing
    router_name: str = "gate"
    router_bias: bool = False  # added to the logits
    gains_name: str | None = None  # of a learned factor on each expert's weight
    bias: bool = False  # in the experts
    correction_bias: bool = False  # added to the scores for choosing, not for weighting
    shared: Mlp | None = None  # runs for every token
    shared_is_gated: bool = False  # and is weighted by a sigmoid of the hidden state
    latent: int | None = None  # the routed experts' inputs and outputs, if narrower than `hidden`
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # A checkpoint may stack them as [experts, 2 * width, hidden] and [experts, hidden, width].
    stacked_names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    stacked_transposed: bool | None = False  # or with the last two axes swapped; None: by shape
    stacked_interleaved: bool = False  # gate and up then take turns

    @property
    def router(self) -> Projection:
        name = f"{self.name}.{self.router_name}"
        return Projection(name, self.experts, self.hidden, bias=self.router_bias, quantizable=False)

    @property
    def correction(self) -> Vector | None:
        name = f"{self.router.name}.e_score_correction_bias"
        return Vector(name, self.experts) if self.correction_bias else None

    @property
    def gains(self) -> Vector | None:
        return Vector(f"{self.name}.{self.gains_name}", self.experts) if self.gains_name else None

    @property
    def shared_gate(self) -> Projection | None:
        gate = Projection(f"{self.name}.shared_expert_gate", 1, self.hidden, quantizable=False)
        return gate if self.shared_is_gated else None

    @property
    def expert_inputs(self) -> int:
        return self.latent or self.hidden

    @property
    def latent_projections(self) -> tuple[Projection, ...]:
        """Into the routed experts' space, and back."""
        if self.latent is None:
            return ()
        return (
            Projection(f"{self.name}.fc1_latent_proj", self.latent, self.hidden),
            Projection(f"{self.name}.fc2_latent_proj", self.hidden, self.latent),
        )

    def experts_hit(self, tokens: int) -> float:
        """How many experts that many tokens reach on average, if they choose uniformly."""
        return self.experts * (1 - (1 - self.routing.top_k / self.experts) ** tokens)

    def expert(self, index: int) -> Mlp:
        return Mlp(
            name=f"{self.name}.experts.{index}",
            hidden=self.expert_inputs,
            width=self.width,
            activation=self.activation,
            bias=self.bias,
            parts=self.parts,
        )

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.router, self.correction, self.gains, self.shared_gate))
        yield from self.latent_projections
        for index in range(self.experts):
            yield from self.expert(index).weights()
        if self.shared:
            yield from self.shared.weights()

    def distinct_weights(self) -> Iterator[tuple[Weight, Self | None]]:
        shared = self.shared.weights() if self.shared else ()
        routing = (self.router, self.correction, self.gains, self.shared_gate)
        around = (*routing, *self.latent_projections, *shared)
        yield from ((weight, None) for weight in around if weight)
        yield from ((weight, self) for weight in self.expert(0).weights())

    def cost(self, shard: Shard, context: int) -> Cost:
        shared = self.shared.cost(shard, context).workspace if self.shared else 0
        routed = self.routing.top_k * (3 * (self.width // shard.size) + self.expert_inputs)
        return Cost(workspace=routed + shared)

    def fused(self) -> Iterator[list[str]]:
        experts, parts = range(self.experts), self.parts[-1 - len(self.expert(0).gate_up) :]
        yield [f"{self.name}.experts.{index}.{part}" for index in experts for part in parts]
        if self.shared:
            yield from self.shared.fused()

    @property
    def mechanisms(self) -> set[str]:
        used = {"expert_biases": self.bias, self.activation: self.activation.startswith("clamped")}
        return {name for name, value in used.items() if value}

    @property
    def moe(self) -> Self:
        return self
