"""What every kind of layer declares. Nothing outside its folder knows more of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from framework.spec.caches import CacheSpec
from framework.spec.tensors import Projection, Shard, Weight


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Of one token on one rank. The bytes that it moves follow from the weights and caches."""

    workspace: int  # values that it holds at once inside the layer
    flops: int = 0  # beyond the layer's projections
    set_aside: int = 0  # values that it keeps, as a draft, until it is known to be accepted
    scratch_bytes: int = 0  # that the layer holds at once, whatever the step's size


@dataclass(frozen=True, kw_only=True)
class LayerSpec(ABC):
    layer: ClassVar[str]  # the dotted name of its `Layer`, which only the ranks import
    capturable: ClassVar[bool] = True  # in a CUDA graph
    verifies_drafts: ClassVar[bool] = False  # with a `State`: its layer implements `accept`
    batch_invariant: ClassVar[bool] = False  # with a `State`: it can run `deterministic=true`
    # Whether a checkpoint may quantise only some of the `fused` matrices. None is then quantised.
    may_mix_formats: ClassVar[bool] = False
    reduces: ClassVar[bool] = False  # its layer sums over the ranks itself
    # Those of "fp8_cache", "deterministic" and "lora" that the planner must refuse.
    lacks: ClassVar[frozenset[str]] = frozenset()

    name: str

    @abstractmethod
    def weights(self) -> Iterable[Weight]: ...

    @abstractmethod
    def cost(self, shard: Shard, context: int) -> Cost:
        """For a token that follows `context` others."""

    def caches(self, shard: Shard) -> Mapping[str, CacheSpec]:
        """By the names under which the layer will ask for them."""
        return {}

    @property
    def recurrent(self) -> bool:
        return any(cache.recurrent for cache in self.caches(Shard()).values())

    def fused(self) -> Iterable[list[str]]:
        """The names of the matrices that are held as one, and so need one format."""
        return ()

    def adaptable(self) -> Iterable[Projection]:
        """The projections that a LoRA adapter may change."""
        return ()

    def distinct_weights(self) -> Iterator[tuple[Weight, Any]]:
        """Pairs of a weight and None. A MoE layer lists one expert, paired with its `Moe`."""
        return ((weight, None) for weight in self.weights())

    @property
    def max_positions(self) -> int | None:
        return None

    @property
    def follows_on(self) -> bool:
        """Whether it reads what the attention before it left in the step, beyond the residual."""
        return False

    @property
    def reads_token_ids(self) -> bool:
        """Only the first pipeline stage has those, and given embeddings have none."""
        return False

    @property
    def least_page_size(self) -> int:
        return 1

    @property
    def mechanisms(self) -> set[str]:
        """What its backend must declare. A backend that ignored one would give wrong answers."""
        return set()

    @property
    def attention(self) -> Any:
        """Its `Attention` or `LatentAttention`, or None."""
        return None

    @property
    def moe(self) -> Any:
        """Its `Moe`, or None."""
        return None

    def _quantizable(self) -> list[Projection]:
        return [w for w in self.weights() if isinstance(w, Projection) and w.quantizable]
