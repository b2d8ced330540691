import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from framework.arithmetic import round_up
from framework.spec.stack import Affine, Stack, table
from framework.spec.tensors import Vector, Weight
from framework.spec.tower import Tile, Tiling, Tower

EMBEDDINGS = "model.vision_model.embeddings"
FENCE = "<fake_token_around_image>"
LONGEST_EDGE = 4096  # whatever the processor's settings say


@dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    """A picture is cut into squares. One more square, at the end, shows all of it."""

    layer: ClassVar[str] = "framework.layers.siglip.layer.SiglipLayer"
    names: ClassVar[str] = r"model\.(vision_model|connector)\..*"

    stack: Stack
    connector: Affine
    side: int  # of a square, in pixels
    longest_edge: int  # that a picture is scaled to before it is cut
    splits: bool

    @property
    def tables(self) -> tuple[Vector, Vector, Vector]:
        """The patches' kernel and bias, and their positions."""
        hidden = self.stack.hidden
        return (
            table(f"{EMBEDDINGS}.patch_embedding.weight", hidden, 3, self.patch, self.patch),
            table(f"{EMBEDDINGS}.patch_embedding.bias", hidden),
            table(
                f"{EMBEDDINGS}.position_embedding.weight", (self.side // self.patch) ** 2, hidden
            ),
        )

    def weights(self) -> Iterator[Weight]:
        yield from (*self.tables, *self.stack.weights(), self.connector.projection)

    def tiling(self, height: int, width: int, most_tokens: int | None) -> Tiling:
        edge, side = self.longest_edge, self.side
        if most_tokens is not None:
            across = math.isqrt(max(1, most_tokens // self.most_tokens - 1))
            edge = min(edge, across * side)
        scaled = _with_longest_edge(height, width, edge, even=True)
        if max(scaled) > LONGEST_EDGE:
            scaled = _with_longest_edge(*scaled, LONGEST_EDGE, even=False)
        whole = (f"{FENCE}<global-img>", Tile(side, side), FENCE)
        if not self.splits or max(scaled) <= side:
            return Tiling((scaled,), whole)
        stretched = _with_longest_edge(*scaled, round_up(max(scaled), side), even=False)
        rows, columns = (round_up(size, side) // side for size in stretched)
        parts: list[str | Tile] = []
        for row in range(rows):
            for column in range(columns):
                label = f"{FENCE}<row_{row + 1}_col_{column + 1}>"
                parts += [label, Tile(side, side, (row * side, column * side))]
            parts.append("\n")
        return Tiling((scaled, (rows * side, columns * side)), (*parts, "\n", *whole))

    @property
    def most_tokens(self) -> int:
        return self.tokens(Tile(self.side, self.side))

    @property
    def least_tokens(self) -> int:
        return self.most_tokens

    @property
    def workspace(self) -> int:
        return self.stack.workspace + self.stack.hidden


def _with_longest_edge(height: int, width: int, edge: int, even: bool) -> tuple[int, int]:
    """The ratio is taken as the model's own processor takes it, which decides some roundings."""
    ratio = width / height
    other = int(edge / ratio if width >= height else edge * ratio)
    other = max(1, other + other % 2 * even)
    return (other, edge) if width >= height else (edge, other)
