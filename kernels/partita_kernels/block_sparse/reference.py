from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partita_kernels.indexer.reference import MOST_SCORES, Lookup
from partita_kernels.operands import cdiv

NO_BLOCK = -1


class Budget(NamedTuple):
    """What a token may read."""

    block: int  # tokens; block b starts at position b * block
    top_k: int  # blocks
    local: int  # so many of those are always its own block and the ones before it


def _by_request(lookup: Lookup, heads: int, *caches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Some of one request's tokens, the [tokens, 1, length] keys that follow each of them, and
    that request's float32 [kv_heads, length, dim] of each cache."""
    rows, positions, pages, size = lookup
    for row in rows.unique().tolist():
        tokens = (rows == row).nonzero()[:, 0]
        places = torch.arange(int(positions[tokens].max()) + 1, device=rows.device)
        own = pages[row, : cdiv(len(places), size)]
        lines = [
            cache.index_select(0, own).float().transpose(0, 1).flatten(1, 2)[:, : len(places)]
            for cache in caches
        ]
        for tile in tokens.split(max(1, MOST_SCORES // (len(places) * heads))):
            yield tile, places > positions[tile, None, None], *lines


def choose(queries: Tensor, cache: Tensor, lookup: Lookup, budget: Budget) -> Tensor:
    """int32 [tokens, heads, top_k]: the blocks that each head scores highest, ascending.

    A block's score is the greatest query . key among its keys up to the token's own. `queries`
    is [tokens, heads, dim] and `cache` [pages, 1, page, dim]. Of equal scores the earliest wins.
    A token with fewer than `top_k` blocks takes them all, and then NO_BLOCK.
    """
    (block, top_k, local), heads = budget, queries.shape[1]
    chosen = queries.new_full((len(queries), heads, top_k), NO_BLOCK, dtype=torch.int32)
    for tile, future, keys in _by_request(lookup, heads, cache):
        scores = (queries[tile].float() @ keys[0].T).masked_fill_(future, -torch.inf)
        scores = F.pad(scores, (0, -scores.shape[2] % block), value=-torch.inf)
        pooled = scores.unflatten(2, (-1, block)).amax(3)
        own = lookup.positions[tile, None, None] // block
        behind = own - torch.arange(pooled.shape[2], device=own.device)
        pooled.masked_fill_((behind >= 0) & (behind < local), torch.inf)
        best = pooled.argsort(dim=2, descending=True, stable=True)[..., :top_k].sort().values
        chosen[tile, :, : best.shape[2]] = best.masked_fill(best > own, NO_BLOCK).int()
    return chosen


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lookup: Lookup,
    *,
    block: int,
    scale: float,
) -> Tensor:
    """[tokens, heads * dim]: causal attention over each KV head's `chosen` blocks.

    `queries` is [tokens, heads, dim], the caches are [pages, kv_heads, page, dim], and `chosen`
    is [tokens, kv_heads, top_k], as `choose` gives it.
    """
    out = queries.new_empty(len(queries), queries[0].numel())
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    for tile, future, own_keys, own_values in _by_request(lookup, queries.shape[1], keys, values):
        blocks = torch.arange(future.shape[2], device=out.device) // block
        # NO_BLOCK marks a spare last column.
        taken = future.new_zeros(len(tile), keys.shape[1], cdiv(len(blocks), block) + 1)
        taken.scatter_(2, chosen[tile].long() % taken.shape[2], True)
        scores = torch.einsum("tkgd,kld->tkgl", grouped[tile].float(), own_keys) * scale
        scores.masked_fill_((future | ~taken[..., blocks])[:, :, None], -torch.inf)
        mixed = torch.einsum("tkgl,kld->tkgd", scores.softmax(3), own_values)
        out[tile] = mixed.flatten(1).to(out.dtype)
    return out


def attend_groups(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lookup: Lookup,
    *,
    group: int,
    scale: float,
) -> Tensor:
    """As `attend`, over the unfinished group and the complete ones in `chosen` [tokens, top_k],
    which all heads share. A token with fewer complete groups lists them first, and then repeats."""
    lengths = lookup.positions[:, None] + 1
    unfinished = (lengths // group).masked_fill_(lengths % group == 0, NO_BLOCK)
    blocks = torch.cat((chosen, unfinished), dim=1)[:, None].expand(-1, keys.shape[1], -1)
    return attend(queries, keys, values, blocks, lookup, block=group, scale=scale)
