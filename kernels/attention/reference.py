from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.attention.interface import Geometry, Scoring, Sequences, Shape

BUNDLE_TOKENS = 1 << 15  # the most keys gathered at once for a bundle of decodes


class _Bundle(NamedTuple):
    """Sequences with equally many queries, padded to the longest."""

    tokens: Tensor  # [sequences, queries]
    lines: Tensor  # flat [sequences, kv_heads, keys], among the cache's lines
    distances: Tensor  # [sequences, 1, queries, keys]: how far a key lies before a query
    visible: Tensor  # where that is not negative


def _bundles(sequences: Sequences) -> Iterator[np.ndarray]:
    lengths = sequences.starts + sequences.counts
    remaining = np.argsort(-lengths[: sequences.decodes], kind="stable")
    while len(remaining):
        longest = lengths[remaining[0]]
        alike = np.count_nonzero(lengths[remaining] * 3 + 64 >= longest * 2)
        size = max(1, min(alike, BUNDLE_TOKENS // longest))
        yield remaining[:size]
        remaining = remaining[size:]
    yield from np.arange(sequences.decodes, len(lengths))[:, None]


class Backend:
    def __init__(self, geometry: Geometry) -> None:
        self._page_size, self._kv_heads = geometry.page_size, geometry.kv_heads
        self._sequences: Sequences | None = None

    def captures(self, shape: Shape) -> bool:
        return False

    def words(self, shape: Shape) -> int:
        return 0

    def plan(self, shape: Shape, sequences: Sequences, words: np.ndarray) -> None:
        self._sequences = sequences

    def bind(self, shape: Shape, words: Tensor, positions: Tensor, page_table: Tensor) -> "Work":
        sequences, bundles = self._sequences, []
        assert sequences is not None
        for members in _bundles(sequences):
            count = sequences.counts[members[0]]
            indices = sequences.firsts[members, None] + np.arange(count)
            tokens = torch.as_tensor(indices, device=positions.device).long()
            length, size = sequences.starts[members].max() + count, self._page_size
            keys = torch.arange(length, device=positions.device)
            distances = positions[tokens][:, None, :, None] - keys
            # A key past its sequence's end repeats the last: its own line may hold another's NaN.
            keys = keys.minimum(positions[tokens[:, -1:]])
            pages = page_table[sequences.rows[members].tolist()].gather(1, keys // size).long()
            heads = torch.arange(self._kv_heads, device=positions.device)[:, None]
            lines = (pages[:, None] * self._kv_heads + heads) * size + keys[:, None] % size
            bundles.append(_Bundle(tokens, lines.flatten(), distances, distances >= 0))
        return Work(bundles)


def _gather(cache: Tensor, bundle: _Bundle, dtype: torch.dtype) -> Tensor:
    """[sequences, kv_heads, keys, dim]"""
    _, kv_heads, _, dim = cache.shape
    gathered = cache.view(-1, dim).index_select(0, bundle.lines).to(dtype)
    return gathered.view(len(bundle.tokens), kv_heads, -1, dim)


def _attend(q: Tensor, k: Tensor, v: Tensor, bundle: _Bundle, scoring: Scoring) -> Tensor:
    """q and the result are [sequences, queries, heads, dim]."""
    visible = bundle.visible
    if scoring.window:
        visible = visible & (bundle.distances < scoring.window)
    if q.shape[1] == 1:  # a key head's queries become rows, so its keys are read once
        q = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        return _weigh(q, k, v, visible, scoring).flatten(1, 2)[:, None]
    return _weigh(q.transpose(1, 2), k, v, visible, scoring).transpose(1, 2)


def _weigh(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    if not scoring.soft_cap:
        return F.scaled_dot_product_attention(
            q, k, v, visible, scale=scoring.scale, enable_gqa=True
        )
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    scores = torch.tanh((q @ k.mT).float() * scoring.scale / scoring.soft_cap) * scoring.soft_cap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


class Work:
    def __init__(self, bundles: list[_Bundle]) -> None:
        self._bundles = bundles

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        out = queries.new_zeros(queries.shape)
        for bundle in self._bundles:
            k = _gather(keys, bundle, queries.dtype)
            v = k if values is keys else _gather(values, bundle, queries.dtype)
            out[bundle.tokens] = _attend(queries[bundle.tokens], k, v, bundle, scoring)
        return out

    def attend_latent(
        self,
        plain: Tensor,
        rotated: Tensor,
        entries: Tensor,
        cache: Tensor,
        up: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        to_keys, to_values = up[:, : plain.shape[-1]], up[:, plain.shape[-1] :]
        absorbed = torch.einsum("thp,hpl->thl", plain, to_keys)
        mixed = self.attend(torch.cat((absorbed, rotated), dim=-1), cache, cache, scoring)
        return torch.einsum("thl,hvl->thv", mixed[..., : up.shape[-1]], to_values).contiguous()
