"""MLA over each token's chosen keys, on the kernel of dense attention.

The chosen slots are a page table with a row for each token and pages of one line.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita_kernels.attention.flash import Keys, Results, flash
from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape
from partita_kernels.attention.items import ITEM_FIELDS, WHOLE, Items
from partita_kernels.attention.merge import merge
from partita_kernels.attention.tiling import SPLIT_PREFILL_TOKENS, choose_tiling
from partita_kernels.attention.work_list import (
    Cut,
    Sections,
    Spans,
    count_pieces,
    cut_keys,
    number_parts,
    prefill_spans,
    write_items,
)
from partita_kernels.gemm.per_head import per_head_matmul
from partita_kernels.operands import cdiv


class _Lists(NamedTuple):
    """Views of the work list, on the host or on the device."""

    live: Any  # [1]: the step's tokens
    narrow_used: Any
    wide_used: Any
    first_parts: Any
    narrow: Any  # one token each
    wide: Any  # a prefill's tokens that drop no key yet, and so can read them together


class _Layout:
    def __init__(self, attention_shape: AttentionShape, invariant: bool, shape: StepShape) -> None:
        tiling, heads = choose_tiling(attention_shape, shape), attention_shape.heads
        self.narrow, self.wide, tokens = tiling.narrow, tiling.wide, shape.tokens
        self.narrow_usual = max(1, tiling.narrow_programs // cdiv(heads, self.narrow.rows))
        keys = self.narrow.keys
        self.cut = Cut(1, self.narrow_usual, keys, keys, one_wave=self.narrow.pipelined)
        self.splits = tokens <= SPLIT_PREFILL_TOKENS and not invariant
        self.wide_tokens = self.wide.tokens(heads)
        self.has_wide = shape.mixed and self.wide_tokens > 1 and not invariant
        self.wide_usual = tokens // self.wide_tokens + 2
        sequences, fields = min(tokens, attention_shape.max_sequences), len(ITEM_FIELDS)
        self._sections = Sections(
            *[(1,)] * 3,
            ((tokens + 1) * self.splits,),
            (tokens + self.cut.pieces * self.splits, fields),
            ((sequences + tokens // self.wide_tokens) * self.has_wide, fields),
        )
        self.words = self._sections.words

    def lists(self, buffer: Any) -> _Lists:
        return _Lists(*self._sections.views(buffer))


class Backend:
    invariant = False

    def __init__(self, attention_shape: AttentionShape) -> None:
        assert attention_shape.top_k
        self._top_k = attention_shape.top_k
        self._layout = functools.cache(functools.partial(_Layout, attention_shape, self.invariant))

    def captures(self, shape: StepShape) -> bool:
        return True

    def words(self, shape: StepShape) -> int:
        return int(self._layout(shape).words)

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        layout = self._layout(shape)
        lists = layout.lists(buffer)
        _, starts, counts, firsts = sequences[:4]
        lists.live[0] = live = counts.sum()
        tokens = np.arange(live)
        positions = np.repeat(starts - firsts, counts) + tokens
        if layout.has_wide:
            early = sequences._replace(counts=np.clip(self._top_k - starts, 0, counts))
            wide = prefill_spans(early, layout.wide_tokens, "all")
            wide = wide._replace(rows=wide.firsts + wide.counts - 1)  # it has the others' keys too
            lists.wide_used[0] = write_items(wide, lists.wide)
            tokens = tokens[(tokens < sequences.decodes) | (positions >= self._top_k)]
        ends, zeros = np.minimum(positions[tokens] + 1, self._top_k), np.zeros_like(tokens)
        narrow = Spans(tokens, zeros + 1, tokens, zeros, ends, zeros + WHOLE)
        if layout.splits:
            pieces = count_pieces(narrow, layout.cut)
            parts = number_parts(narrow, pieces, lists.first_parts)
            narrow = cut_keys(narrow, pieces, parts, layout.cut)
        lists.narrow_used[0] = write_items(narrow, lists.narrow)

    def bind(
        self, shape: StepShape, buffer: Tensor, positions: Tensor, page_table: Tensor
    ) -> "AttentionMetadata":
        return AttentionMetadata(self._layout(shape), buffer, positions, page_table)


class InvariantBackend(Backend):
    """Every token goes through its keys alone and in one piece, so no batch changes its bits."""

    invariant = True


class AttentionMetadata:
    def __init__(self, layout: _Layout, buffer: Tensor, positions: Tensor, slots: Tensor) -> None:
        self._layout, self._lists, self._tables = layout, layout.lists(buffer), (positions, slots)

    def attend_latent(
        self,
        plain: Tensor,
        rotated: Tensor,
        entries: Tensor,
        cache: Tensor,
        up: Tensor,
        softmax: SoftmaxParams,
    ) -> Tensor:
        layout, lists, plain_dim = self._layout, self._lists, plain.shape[2]
        absorbed = per_head_matmul(plain, up[:, :plain_dim], lists.live, True)
        results = Results(torch.empty_like(absorbed), None)
        keys = Keys.latent(cache, up.shape[2])._replace(page_size=1)

        def run(items: Items, *how: Any) -> None:
            items = items._replace(loose=True)
            flash(absorbed, rotated, keys, items, *self._tables, softmax, *how)

        if layout.has_wide:
            run(Items(lists.wide, lists.wide_used, layout.wide_usual), layout.wide, results)
        if layout.splits:
            # A token that is cut has more than one piece's keys, so it at most doubles its share.
            shape = (2 * layout.cut.pieces, *absorbed.shape[1:])
            partial = absorbed.new_empty(shape, dtype=torch.float32)
            parts = (partial, partial.new_empty(shape[:2]), lists.first_parts)
            run(Items(lists.narrow), layout.narrow, results, parts)
            merge(*parts, results)
        else:
            run(Items(lists.narrow, lists.narrow_used, layout.narrow_usual), layout.narrow, results)
        return per_head_matmul(results.out, up[:, plain_dim:].mT, lists.live, True)
