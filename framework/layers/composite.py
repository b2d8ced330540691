from collections.abc import Sequence

from framework.weights.loader import Loadable
from framework.weights.source import Source


class Composite:
    """A layer whose weights are those of its parts."""

    parts: Sequence[Loadable]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def load(self, source: Source) -> None:
        for part in self.parts:
            part.load(source)
