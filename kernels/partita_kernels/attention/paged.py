"""The Triton attention backend. Its grids depend on a step's shape alone, so graphs can hold it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita_kernels.attention import expansion, sparse
from partita_kernels.attention.flash import Keys, Results, flash
from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape
from partita_kernels.attention.items import ITEM_FIELDS, Items
from partita_kernels.attention.merge import merge
from partita_kernels.attention.tiling import SPLIT_PREFILL_TOKENS, Tiles, choose_tiling
from partita_kernels.attention.work_list import (
    LEAST_EXPANDING,
    Cut,
    Sections,
    Spans,
    count_pieces,
    cut_keys,
    decode_spans,
    expanded_keys,
    expanded_spans,
    first_keys,
    join,
    number_parts,
    prefill_spans,
    write_items,
)
from partita_kernels.gemm.per_head import per_head_matmul
from partita_kernels.operands import GROUP, Activations, Encoding, cdiv

WIDE_PIECE_KEYS = 256  # a wide tile's partial result costs as much as many keys
# What MLA expands at once, beside a step's own keys. The layer's spec repeats these two.
EXPANDED_KEYS, EXPANDED_HEADS = 65536, 16


class _Lists(NamedTuple):
    """Views of the work list, on the host or on the device."""

    latent_tokens: Any  # [1]: the leading tokens that read the cache in the latent space
    wide_used: Any
    new_used: Any
    expansion_used: Any
    first_parts: Any
    narrow: Any  # decodes
    wide: Any  # prefills (under MLA their latent keys only), and some shapes' shared prefixes
    new: Any  # under MLA, the prefills against their expanded keys
    expansion: Any  # and those keys


class _Layout:
    """The tiles of one shape, and room for the most items that a step of that shape can have."""

    def __init__(self, attention_shape: AttentionShape, shape: StepShape) -> None:
        self.tiling = tiling = choose_tiling(attention_shape, shape)
        group, latent = attention_shape.heads // attention_shape.kv_heads, attention_shape.latent

        def cut(tiles: Tiles, programs: int, least: int) -> Cut:
            pieces = max(1, programs // (attention_shape.kv_heads * cdiv(group, tiles.rows)))
            grain = max(tiling.narrow.keys, tiling.wide.keys)
            return Cut(tiles.tokens(group), pieces, grain, least, one_wave=tiles.pipelined)

        self.loose = attention_shape.loose
        self.narrow = cut(tiling.narrow, tiling.narrow_programs, tiling.narrow.keys)
        self.wide = cut(tiling.wide, tiling.wide_programs, WIDE_PIECE_KEYS)
        self.shares_widely = tiling.wide_prefixes
        self.shares = self.shares_widely or not latent or self.narrow.tile_tokens > 1
        self.has_wide = shape.mixed or self.shares_widely
        self.splits_prefills = shape.mixed and shape.tokens <= SPLIT_PREFILL_TOKENS
        sequences = min(shape.tokens, attention_shape.max_sequences)
        merged = shape.tokens if self.splits_prefills else sequences
        self.parts = sum(c.pieces * c.tile_tokens for c in (self.narrow, self.wide)) + 2 * merged

        def tiles(tile_tokens: int) -> int:
            return sequences + (shape.tokens - sequences) // tile_tokens

        # Grids for the worst case, a ragged tile for every sequence, would be nearly all idle.
        self.usual_new = shape.tokens // tiling.new.rows + 2
        self.usual_wide = self.wide.pieces
        if not latent:
            self.usual_wide = max(self.usual_wide, shape.tokens // self.wide.tile_tokens + 2)
        expands = latent and shape.mixed
        self.room = min(attention_shape.max_len, EXPANDED_KEYS) * (shape.tokens >= LEAST_EXPANDING)
        self.usual_expansion = (shape.tokens + self.room) // expansion.LINES + 2
        fields = len(ITEM_FIELDS)
        self._sections = Sections(
            *[(1,)] * 4,
            (merged + 1,),
            (self.narrow.pieces + sequences + sequences // 2, fields),
            ((self.wide.pieces + tiles(self.wide.tile_tokens)) * self.has_wide, fields),
            (tiles(tiling.new.rows) * expands, fields),
            ((sequences + self.usual_expansion) * expands, fields),
        )
        self.words = self._sections.words

    def lists(self, buffer: Any) -> _Lists:
        return _Lists(*self._sections.views(buffer))


def _plan_expansion(layout: _Layout, sequences: Sequences, lists: _Lists) -> Spans:
    """Returns what the prefills are left to read in the latent space."""
    prefills, keys = expanded_keys(sequences, layout.room)
    lines = prefill_spans(keys, expansion.LINES, "all")
    lists.expansion_used[0] = write_items(lines, lists.expansion)
    new = expanded_spans(prefills, keys, layout.tiling.new.rows)
    lists.new_used[0] = write_items(new, lists.new)
    ends = (prefills.firsts + prefills.counts)[prefills.starts > 0]
    lists.latent_tokens[0] = ends.max(initial=sequences.decodes)
    return prefill_spans(prefills, layout.wide.tile_tokens, "cached")


class Backend:
    Sparse = sparse.Backend

    def __init__(self, attention_shape: AttentionShape) -> None:
        self._latent, self._window = attention_shape.latent, attention_shape.window
        self._layout = functools.cache(functools.partial(_Layout, attention_shape))

    def captures(self, shape: StepShape) -> bool:
        return True

    def words(self, shape: StepShape) -> int:
        return int(self._layout(shape).words)

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        layout = self._layout(shape)
        lists = layout.lists(buffer)
        if not layout.shares:
            sequences = sequences._replace(shared=None)
        narrow, shared = decode_spans(
            sequences, layout.wide if layout.shares_widely else layout.narrow, self._window
        )
        narrow, wide = (narrow, shared) if layout.shares_widely else (join(narrow, shared), None)
        prefills = None
        lists.latent_tokens[0] = sequences.decodes
        if shape.mixed and self._latent:
            prefills = _plan_expansion(layout, sequences, lists)
        elif shape.mixed:
            prefills = prefill_spans(sequences, layout.wide.tile_tokens, "all")
            if self._window:
                positions = prefills.ends - prefills.counts
                prefills.begins[:] = first_keys(positions, self._window, layout.wide.grain)
        if layout.splits_prefills:
            wide, prefills = join(wide, prefills), None

        narrow_pieces, count = count_pieces(narrow, layout.narrow), len(narrow.firsts)
        pieces = narrow_pieces
        if wide is not None:
            pieces = np.append(narrow_pieces, count_pieces(wide, layout.wide))
        parts = number_parts(join(narrow, wide), pieces, lists.first_parts)
        write_items(cut_keys(narrow, narrow_pieces, parts[:count], layout.narrow), lists.narrow)
        if wide is not None:
            wide = cut_keys(wide, pieces[count:], parts[count:], layout.wide)
        has_wide = wide is not None or prefills is not None
        lists.wide_used[0] = write_items(join(wide, prefills), lists.wide) if has_wide else 0

    def bind(
        self, shape: StepShape, buffer: Tensor, positions: Tensor, page_table: Tensor
    ) -> "AttentionMetadata":
        return AttentionMetadata(self._layout(shape), shape.mixed, buffer, positions, page_table)


class AttentionMetadata:
    def __init__(
        self, layout: _Layout, mixed: bool, buffer: Tensor, positions: Tensor, page_table: Tensor
    ) -> None:
        self._layout, self._mixed, self._lists = layout, mixed, layout.lists(buffer)
        self._tables = (positions, page_table)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        softmax: SoftmaxParams,
        encoding: Encoding,
    ) -> Activations:
        like = queries[..., : values.shape[3]]
        encodes = encoding == "fp8_group" and like.shape[2] == GROUP  # a head is a group
        rows = like[:, 0, :1].expand(-1, like[0].numel())
        out = Activations.empty(
            rows, like.dtype, encoding if encodes else "plain", keep_plain=False
        )
        written = out.operand(encoding if encodes else "plain").view(like.shape)
        results = Results(written, None, out.scales)
        self._read_cache(queries, None, Keys.paged(keys, values), softmax, results)
        return out

    def attend_latent(
        self,
        plain: Tensor,
        rotated: Tensor,
        entries: Tensor,
        cache: Tensor,
        up: Tensor,
        softmax: SoftmaxParams,
    ) -> Tensor:
        """Decodes read their keys in the latent space. A prefill's keys are expanded, which takes
        a third of the arithmetic; where some are not, that pass resumes from the first one."""
        (tokens, heads, plain_dim), latent = plain.shape, up.shape[2]
        layout, lists, cached = self._layout, self._lists, Keys.latent(cache, latent)
        reach = (lists.latent_tokens, not self._mixed)
        absorbed = per_head_matmul(plain, up[:, :plain_dim], *reach)
        lse = plain.new_empty(tokens, heads, dtype=torch.float32) if self._mixed else None
        blended = absorbed.new_empty(absorbed.shape)
        self._read_cache(absorbed, rotated, cached, softmax, Results(blended, lse))
        out = per_head_matmul(blended, up[:, plain_dim:].mT, *reach)
        if lse is None:
            return out
        group = max(size for size in range(1, EXPANDED_HEADS + 1) if heads % size == 0)
        expanded = plain.new_empty(tokens + layout.room, group * up.shape[1])
        rope = plain.new_empty(len(expanded), rotated.shape[2])
        keys = Keys(expanded, rope, expanded[:, plain_dim:], out.shape[2], group, 0, up.shape[1])
        lines = Items(lists.expansion, lists.expansion_used, layout.usual_expansion)
        items, tiles = Items(lists.new, lists.new_used, layout.usual_new), layout.tiling.new
        for own in (slice(first, first + group) for first in range(0, heads, group)):
            expansion.expand(cache, up[own], lines, self._tables[1], expanded, rope)
            queries, results = (plain[:, own], rotated[:, own]), Results(out[:, own], lse[:, own])
            flash(*queries, keys, items, *self._tables, softmax, tiles, results)
        return out

    def _read_cache(
        self,
        queries: Tensor,
        rope: Tensor | None,
        keys: Keys,
        softmax: SoftmaxParams,
        results: Results,
    ) -> None:
        layout, lists = self._layout, self._lists
        partial = queries.new_empty(layout.parts, *results.out.shape[1:], dtype=torch.float32)
        parts = (partial, partial.new_empty(partial.shape[:2]), lists.first_parts)

        def run(items: Items, tiles: Tiles, *parts: Any) -> None:
            items = items._replace(loose=layout.loose)
            flash(queries, rope, keys, items, *self._tables, softmax, tiles, results, *parts)

        if layout.has_wide:
            wide_parts = [parts] if layout.splits_prefills or layout.shares_widely else []
            run(
                Items(lists.wide, lists.wide_used, layout.usual_wide),
                layout.tiling.wide,
                *wide_parts,
            )
        # Narrow tiles wait for memory and wide ones for arithmetic, so they share the GPU well.
        run(Items(lists.narrow, alongside=layout.has_wide), layout.tiling.narrow, parts)
        merge(*parts, results)
