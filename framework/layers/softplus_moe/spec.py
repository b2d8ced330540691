from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from framework.layers.moe.spec import Moe
from framework.spec.tensors import Vector, Weight


@dataclass(frozen=True, kw_only=True)
class SoftplusMoe(Moe):
    """An expert's score is sqrt(softplus(logit))."""

    layer: ClassVar[str] = "framework.layers.softplus_moe.layer.SoftplusMoeLayer"

    hashed_tokens: int = 0  # with hash routing, the vocabulary: a token's id chooses its experts

    @property
    def table(self) -> Vector | None:
        name, dims = f"{self.router.name}.tid2eid", (self.hashed_tokens, self.routing.top_k)
        return Vector(name, dims[0], integers=True, dims=dims, wide=True) if dims[0] else None

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        yield from filter(None, [self.table])

    def distinct_weights(self) -> Iterator[tuple[Weight, Self | None]]:
        yield from super().distinct_weights()
        yield from [(self.table, None)] if self.table else ()

    @property
    def reads_token_ids(self) -> bool:
        return self.hashed_tokens > 0
