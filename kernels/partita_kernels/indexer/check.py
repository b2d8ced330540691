"""The start-up check of the indexer's choice."""

from typing import Any

import torch
from torch import Tensor

from partita_kernels.indexer import reference
from partita_kernels.indexer.reference import Lookup

LENGTH = 18  # times top_k: several splits, and several rounds for a token that is not split


class RandomContext:
    """Random inputs for one request of `length` tokens, whose pages are shuffled."""

    def __init__(self, lookup: Lookup, length: int) -> None:
        self._device = device = lookup.rows.device
        self._generator = torch.Generator(device).manual_seed(0)
        count = length // lookup.page_size + 1
        self.pages = torch.randperm(count, generator=self._generator, device=device).int()

    def noise(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).to(dtype)

    def cache_like(self, cache: Tensor) -> Tensor:
        return self.noise((len(self.pages), *cache.shape[1:]), cache.dtype)


def share_missed(found: Tensor, expected: Tensor) -> float:
    """Of the positions that the reference chose, in the worst row."""
    places = torch.searchsorted(found, expected).clamp_max(found.shape[1] - 1)
    return float((found.gather(1, places) != expected).float().mean(1).max())


def judge_choice(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, float]:
    """The check's own steps are too short to drop a key. So the same kernel variants also choose
    from a long context of random keys, for the step's first and last token."""
    queries, weights, angles, cache, lookup = args
    length = LENGTH * options["top_k"] + 3
    context = RandomContext(lookup, length)
    positions = torch.zeros_like(lookup.positions)
    positions[0], positions[-1] = length - 1, length - 2
    long = (
        context.noise(queries.shape, queries.dtype),
        context.noise(weights.shape, weights.dtype),
        angles,
        context.cache_like(cache),
        Lookup(torch.zeros_like(lookup.rows), positions, context.pages[None], lookup.page_size),
    )
    found = kernel(*args, **options)
    pairs = (found, args), (kernel(*long, **options), long)
    return found, max(share_missed(ours, reference.choose(*on, **options)) for ours, on in pairs)
