from typing import NamedTuple

import torch
from torch import Tensor

from partita_kernels.streams.reference import norm_streams

LEAST_SCORE = 1e-6  # in magnitude, under the square root


class History(NamedTuple):
    """Where a step's tokens find the ones before them."""

    tokens: Tensor  # int32 [requests, positions]
    rows: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]


class Hashes(NamedTuple):
    """All int64. The heads of bigrams come first, then as many of trigrams, and so on."""

    multipliers: Tensor  # [order]: of the token itself, and of each one before it
    sizes: Tensor  # [heads]
    offsets: Tensor  # [heads]: where each one's rows begin in the table


class Table(NamedTuple):
    """A rank holds the rows `own` of every shard, one shard below the other."""

    values: Tensor  # [shards * len(own), width]
    scales: Tensor | None  # float32, one a row, if the values are FP8
    shard_rows: int
    own: range


def look_up(
    history: History, hashes: Hashes, table: Table, *, eos: int, dtype: torch.dtype
) -> Tensor:
    """[tokens, heads * width], with zeros for the rows of other ranks.

    An n-gram's hash is the XOR of its ids times their multipliers. The ids before an `eos`, and
    before the first token, count as `eos`.
    """
    tokens, rows, positions = history
    mixed = tokens[rows, positions].long() * hashes.multipliers[0]
    ended, by_order = positions < 0, []
    for back, multiplier in enumerate(hashes.multipliers[1:], 1):
        earlier = tokens[rows, (positions - back).clamp_min(0)].long()
        ended = ended | (positions < back) | (earlier == eos)
        mixed = mixed ^ earlier.masked_fill(ended, eos) * multiplier
        by_order.append(mixed)
    by_head = torch.stack(by_order, 1).repeat_interleave(len(hashes.sizes) // len(by_order), 1)
    ids = by_head % hashes.sizes + hashes.offsets
    within = ids % table.shard_rows - table.own.start
    held = (within >= 0) & (within < len(table.own))
    lines = (ids // table.shard_rows * len(table.own) + within) * held
    values = table.values.index_select(0, lines.flatten()).float().unflatten(0, lines.shape)
    if table.scales is not None:
        values *= table.scales[lines]
    return values.masked_fill_(~held[..., None], 0).flatten(1).to(dtype)


def gate(
    streams: Tensor, projected: Tensor, norms: tuple[Tensor, ...], eps: float
) -> tuple[Tensor, Tensor]:
    """What each of the streams [tokens, n, hidden] takes of a value, and the norm of that.

    `projected` [tokens, (n + 1) * hidden] is a key for each stream, and then the value. `norms`
    are the weights for the streams, the keys and the result. Both results are [tokens, n * hidden].
    """
    keys, value = projected.float().unflatten(1, (-1, streams.shape[2])).split(streams.shape[1], 1)
    products = norm_streams(streams.float(), norms[0], eps) * norm_streams(keys, norms[1], eps)
    scores = products.view_as(keys).sum(2, keepdim=True) * streams.shape[2] ** -0.5
    gated = (scores.abs().clamp_min(LEAST_SCORE).sqrt() * scores.sign()).sigmoid() * value
    return gated.flatten(1).to(streams.dtype), norm_streams(gated, norms[2], eps).to(streams.dtype)
