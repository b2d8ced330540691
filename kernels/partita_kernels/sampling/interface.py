"""What every sampler offers. `reference.py` holds the contract of both functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class SamplerBackend:
    find_cutoffs: Callable[..., Tensor]
    draw: Callable[..., Tensor]

    def filter_and_draw(self, logits: Tensor, draws: Any) -> tuple[Tensor, Tensor]:
        """The tokens, and the cutoffs that they were drawn under."""
        cutoffs = self.find_cutoffs(logits, draws)
        return self.draw(logits, draws, cutoffs), cutoffs
