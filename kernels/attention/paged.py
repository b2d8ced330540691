"""The Triton attention backend. Its grids depend on a step's shape alone, so graphs can hold it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.attention.flash import ITEM_FIELDS, Items, Keys, Results, Tiles, flash
from kernels.attention.interface import Geometry, Scoring, Sequences, Shape
from kernels.attention.merge import merge
from kernels.attention.tiling import choose_tiling
from kernels.attention.work_list import decode_items, prefill_items
from kernels.gemm.per_head import per_head_product
from kernels.launch import chip


class _Lists(NamedTuple):
    """Views of the work list, on the host or on the device."""

    latent_tokens: Any  # [1]: the leading tokens that read the cache in the latent space
    prefills_used: Any
    cached_used: Any
    first_parts: Any
    decode: Any
    prefill: Any
    cached: Any


class _Layout:
    """The tiles of one shape, and room for the most items that a step of that shape can have."""

    def __init__(self, geometry: Geometry, shape: Shape) -> None:
        self.tiling = tiling = choose_tiling(geometry, shape)
        group = geometry.heads // geometry.kv_heads
        self.decode_tokens = tiling.decode.tokens(group)
        self.prefill_tokens = tiling.prefill.tokens(1 if geometry.latent else group)
        self.cached_tokens = tiling.cached.tokens(group)
        programs_an_item = geometry.kv_heads * -(-group // tiling.decode.rows)
        self.pieces = max(1, tiling.decode_programs // programs_an_item)
        sequences = min(shape.tokens, geometry.max_sequences)
        self.parts = self.pieces * self.decode_tokens + 2 * sequences

        def tiles(tile_tokens: int) -> int:
            return sequences + (shape.tokens - sequences) // tile_tokens if shape.mixed else 0

        # Grids for the worst case, a ragged tile for every sequence, would be nearly all idle.
        self.usual_prefills = shape.tokens // self.prefill_tokens + 2
        self.usual_cached = min(shape.tokens // self.cached_tokens + 2, chip().processors)
        fields = len(ITEM_FIELDS)
        self._shapes = (
            *[(1,)] * 3,
            (sequences + 1,),
            (self.pieces + sequences + sequences // 2, fields),
            (tiles(self.prefill_tokens), fields),
            (tiles(self.cached_tokens) if geometry.latent else 0, fields),
        )
        self._sizes = [int(np.prod(shape)) for shape in self._shapes]
        self._offsets = np.cumsum([0] + [size + -size % 4 for size in self._sizes]).tolist()
        self.words = self._offsets[-1]

    def lists(self, words: Any) -> _Lists:
        sections = zip(self._offsets, self._sizes, self._shapes, strict=False)
        return _Lists(*(words[at : at + size].reshape(shape) for at, size, shape in sections))


class Backend:
    def __init__(self, geometry: Geometry) -> None:
        self._latent = geometry.latent
        self._layout = functools.cache(functools.partial(_Layout, geometry))

    def captures(self, shape: Shape) -> bool:
        return True

    def words(self, shape: Shape) -> int:
        return int(self._layout(shape).words)

    def plan(self, shape: Shape, sequences: Sequences, words: np.ndarray) -> None:
        layout = self._layout(shape)
        lists, grain = layout.lists(words), layout.tiling.decode.keys
        decode_items(
            sequences, layout.decode_tokens, grain, layout.pieces, lists.decode, lists.first_parts
        )
        lists.latent_tokens[0] = sequences.decodes
        if not shape.mixed:
            return
        keys = "new" if self._latent else "all"
        lists.prefills_used[0] = prefill_items(
            sequences, layout.prefill_tokens, keys, lists.prefill
        )
        if self._latent:
            lists.cached_used[0] = prefill_items(
                sequences, layout.cached_tokens, "cached", lists.cached
            )
            starts, counts = (array[sequences.decodes :] for array in sequences[1:3])
            lists.latent_tokens[0] += counts[starts > 0].sum()

    def bind(self, shape: Shape, words: Tensor, positions: Tensor, page_table: Tensor) -> "Work":
        return Work(self._layout(shape), shape.mixed, words, positions, page_table)


class Work:
    def __init__(
        self, layout: _Layout, mixed: bool, words: Tensor, positions: Tensor, page_table: Tensor
    ) -> None:
        self._tiling, self._parts, self._mixed = layout.tiling, layout.parts, mixed
        self._lists = lists = layout.lists(words)
        self._prefills = Items(lists.prefill, lists.prefills_used, layout.usual_prefills)
        self._cached = Items(lists.cached, lists.cached_used, layout.usual_cached)
        self._tables = (positions, page_table)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        _, kv_heads, page_size, dim = keys.shape
        cached = Keys(keys.view(-1, dim), None, values.view(-1, dim), dim, kv_heads, page_size)
        problem = (queries, None, cached)
        out = queries.new_empty(queries.shape)
        if self._mixed:
            self._run(problem, self._prefills, scoring, self._tiling.prefill, out, None)
        self._decode(problem, scoring, out)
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
        """Cached keys are read in the latent space. A prefill's own keys are expanded, which
        takes a third of the arithmetic, and their pass resumes from the first one's result."""
        (tokens, heads, plain_dim), latent = plain.shape, up.shape[2]
        lists, lines = self._lists, cache.view(-1, cache.shape[3])
        reach = (lists.latent_tokens, not self._mixed)
        absorbed = per_head_product(plain, up[:, :plain_dim], *reach)
        cached = Keys(lines[:, :latent], lines[:, latent:], None, latent, 1, cache.shape[2])
        problem = (absorbed, rotated, cached)
        blended = torch.empty_like(absorbed)
        if not self._mixed:
            self._decode(problem, scoring, blended)
            return per_head_product(blended, up[:, plain_dim:].mT, *reach)

        lse = plain.new_empty(tokens, heads, dtype=torch.float32)
        self._run(problem, self._cached, scoring, self._tiling.cached, blended, lse)
        self._decode(problem, scoring, blended)
        out = per_head_product(blended, up[:, plain_dim:].mT, *reach)
        expanded = F.linear(entries[:, :latent], up.flatten(0, 1))
        values = expanded[:, plain_dim:]
        new = Keys(expanded, entries[:, latent:], values, out.shape[2], heads, 0, up.shape[1])
        self._run((plain, rotated, new), self._prefills, scoring, self._tiling.prefill, out, lse)
        return out

    def _run(
        self,
        problem: tuple[Tensor, Tensor | None, Keys],
        items: Items,
        scoring: Scoring,
        tiles: Tiles,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        flash(*problem, items, *self._tables, scoring, tiles, Results(out, lse))

    def _decode(
        self, problem: tuple[Tensor, Tensor | None, Keys], scoring: Scoring, out: Tensor
    ) -> None:
        partial = out.new_empty(self._parts, *out.shape[1:], dtype=torch.float32)
        parts = (partial, partial.new_empty(partial.shape[:2]), self._lists.first_parts)
        # Decodes wait for memory and prefills for arithmetic, so they share the chip well.
        items, tiles = Items(self._lists.decode, alongside=self._mixed), self._tiling.decode
        flash(*problem, items, *self._tables, scoring, tiles, Results(out, None), parts)
        merge(*parts, out)
