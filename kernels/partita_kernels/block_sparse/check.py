"""The start-up check. Its own steps are too short to drop a block, so the same kernel variants
also run on a long context of random keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from partita_kernels.block_sparse import reference
from partita_kernels.indexer.check import RandomContext
from partita_kernels.indexer.reference import Lookup

LENGTH = 9  # times the tokens that a query reads
LONG_TOKENS = 2  # at each end of the step


class _LongContext(RandomContext):
    """One request, at whose end the step's first and last tokens lie."""

    def __init__(self, lookup: Lookup, read: int) -> None:
        length = LENGTH * read + 3
        super().__init__(lookup, length)
        rows, positions = torch.ones_like(lookup.rows), torch.zeros_like(lookup.positions)
        for back in range(min(LONG_TOKENS, len(rows))):
            rows[back] = rows[-1 - back] = 0
            positions[back], positions[-1 - back] = length - 1 - back, length - 3 - back
        self.lookup = Lookup(rows, positions, self.pages.repeat(2, 1), lookup.page_size)


def share_missed(found: Tensor, expected: Tensor) -> float:
    """Of the blocks that the reference chose, in the worst row."""
    return float((expected[..., None] != found[..., None, :]).all(-1).float().mean(-1).max())


def judge_choice(kernel: Any, args: tuple[Any, ...], _: dict[str, Any]) -> tuple[Any, float]:
    queries, cache, lookup, budget = args
    context = _LongContext(lookup, budget.top_k * budget.block)
    noise = context.noise(queries.shape, queries.dtype)
    long, found = (noise, context.cache_like(cache), context.lookup, budget), kernel(*args)
    pairs = (found, args), (kernel(*long), long)
    return found, max(share_missed(ours, reference.choose(*on)) for ours, on in pairs)


def judge_attention(
    by_rows: Callable[..., tuple[Any, float]],
    kernel: Any,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> tuple[Any, float]:
    """`by_rows` compares one call with the reference."""
    queries, keys, values, chosen, lookup = args
    budget = reference.Budget(options["block"], chosen.shape[2], local=1)
    context = _LongContext(lookup, budget.top_k * budget.block)
    keys, values = context.cache_like(keys), context.cache_like(values)
    queries = context.noise(queries.shape, queries.dtype)
    chosen = reference.choose(queries[:, : keys.shape[1]], keys[:, :1], context.lookup, budget)
    found, error = by_rows(kernel, args, options)
    long = queries, keys, values, chosen, context.lookup
    return found, max(error, by_rows(kernel, long, options)[1])
