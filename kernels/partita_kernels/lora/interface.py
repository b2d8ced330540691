"""What every LoRA backend takes. A backend is a `LoraBackend` with `add_deltas`."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita_kernels.operands import cdiv

TILE_FIELDS = 3  # a slot, the first place in `order`, and a count that may be 0


class Factors(NamedTuple):
    """Every slot's A and scaled B for the parts of one fused projection. Unused ranks are zero."""

    down: Tensor  # [slots, parts, rank, inputs]
    up: Tensor  # flat: each part's [slots, rank, width], one after another
    widths: tuple[int, ...]

    @classmethod
    def allocate(
        cls,
        widths: tuple[int, ...],
        inputs: int,
        slots: int,
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Factors":
        down = torch.zeros(slots, len(widths), rank, inputs, dtype=dtype, device=device)
        return cls(down, down.new_zeros(slots * rank * sum(widths)), widths)

    @property
    def ups(self) -> list[Tensor]:
        slots, _, rank, _ = self.down.shape
        parts = self.up.split([slots * rank * width for width in self.widths])
        return [part.view(slots, rank, -1) for part in parts]

    @property
    def columns(self) -> list[slice]:
        cuts = itertools.accumulate(self.widths, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(cuts)]


class Segments(NamedTuple):
    """A step's tokens by slot. Those of the base model come last, as a slot of rank 0."""

    order: Tensor  # int32 [tokens]: a permutation, with padding at its end
    bounds: Tensor  # int32 [slots + 1]: each slot's first place in `order`
    tiles: Tensor  # int32 [most, TILE_FIELDS]: runs of up to `tile_tokens(tokens)` of one slot
    ranks: Tensor  # int32 [slots + 1]: in use, rounded up to 16


def tile_tokens(tokens: int) -> int:
    return 16 if tokens <= 256 else 64


def _sizes(tokens: int, slots: int) -> tuple[int, int, int]:
    tiles = min(tokens, tokens // tile_tokens(tokens) + slots + 1)
    return tokens, slots + 1, tiles * TILE_FIELDS


def _sections(words: Tensor | np.ndarray, tokens: int, slots: int) -> list:
    sizes = _sizes(tokens, slots)
    firsts = itertools.accumulate((cdiv(size, 4) * 4 for size in sizes), initial=0)
    return [words[first : first + size] for first, size in zip(firsts, sizes, strict=False)]


def count_words(tokens: int, slots: int) -> int:
    return sum(cdiv(size, 4) * 4 for size in _sizes(tokens, slots))


def plan_segments(token_slots: np.ndarray, tokens: int, slots: int) -> np.ndarray:
    """The buffer for `bind_segments`. `token_slots` has no padding, and a token without an adapter
    has the value `slots` there."""
    words, step = np.zeros(count_words(tokens, slots), np.int32), tile_tokens(tokens)
    order, bounds, tiles = _sections(words, tokens, slots)
    order[:] = np.arange(tokens)
    order[: len(token_slots)] = np.argsort(token_slots, kind="stable")
    counts = np.bincount(token_slots, minlength=slots + 1)
    bounds[1:] = np.cumsum(counts[:-1])
    fields = [
        field
        for slot, (first, count) in enumerate(zip(bounds.tolist(), counts.tolist(), strict=True))
        for done in range(0, count, step)
        for field in (slot, first + done, min(step, count - done))
    ]
    tiles[: len(fields)] = fields
    return words


def bind_segments(words: Tensor, tokens: int, ranks: Tensor) -> Segments:
    order, bounds, tiles = _sections(words, tokens, len(ranks) - 1)
    return Segments(order, bounds, tiles.view(-1, TILE_FIELDS), ranks)


class LoraBackend:
    add_deltas: Callable[..., Tensor]  # as in `reference.py`
