"""For every kind of attention that pools groups of tokens into entries."""

from types import ModuleType

from torch import Tensor

from framework.layers.context import PagedView
from partita_kernels.compressed_attention.reference import Lines


def store_inputs(
    kernels: ModuleType, x: Tensor, waiting: PagedView, done: PagedView, ratio: int
) -> tuple[Lines, Lines]:
    """Cache `x` until its group is complete. Returns the inputs and the entries, for pooling."""
    kernels.copy_and_store(x, waiting.slots, waiting.planes[0])
    return Lines(waiting.planes[0], waiting.lookup), Lines(done.planes[0], done.lookup, ratio)


def choose_entries(
    kernels: ModuleType,
    queries: Tensor,
    weights: Tensor,
    angles: Tensor,
    keys: Lines,
    top_k: int,
    *,
    interleaved: bool = True,
) -> Tensor:
    """Each token's best entries, by DSA's indexer `kernels`, which see them as a shorter sequence.

    The publishers scale the scores by positive constants, which change no choice.
    """
    lasts = ((keys.lookup.positions + 1) // keys.ratio - 1).clamp_min_(0)
    lookup = keys.lookup._replace(positions=lasts, page_size=keys.cache.shape[2])
    chosen: Tensor = kernels.choose(
        queries, weights, angles, keys.cache, lookup, top_k=top_k, interleaved=interleaved
    )
    return chosen
