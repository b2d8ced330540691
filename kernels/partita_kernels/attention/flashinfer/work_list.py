"""A step's sequences in the form that FlashInfer reads: offsets into one list of pages."""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.attention.interface import AttentionShape, Sequences, StepShape
from partita_kernels.launch import await_inputs, launch


class Lists(NamedTuple):
    """Views of the work list, on the host or on the device. All zeros is a list of no work."""

    rows: Any
    page_offsets: Any
    last_page_lengths: Any
    decode_offsets: Any  # of queries
    prefill_offsets: Any  # of queries, from the first token that is no decode
    cached_plan: Any  # FlashInfer's plan for the pass that splits long sequences
    prefill_plan: Any


class Planned(NamedTuple):
    """What the host must know of a step to launch it. Steps of decodes differ only by shape."""

    decodes: int = 0
    prefills: int = 0
    cached_tokens: int = 0  # the leading tokens that the cached pass serves
    live: int = 0
    cached: Any = None  # FlashInfer's description of each plan
    prefill: Any = None


# pages[offsets[s] : offsets[s + 1]] = the first pages of table[rows[s]]. Grid: (sequences,).
@triton.jit(do_not_specialize=["row_pages"])
def _list_pages(
    table: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    row_pages: tl.tensor,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    sequence = tl.program_id(0)
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    row = table + tl.load(rows + sequence).to(tl.int64) * row_pages
    for first in range(0, end - begin, C):
        places = first + tl.arange(0, C)
        inside = places < end - begin
        tl.store(pages + begin + places, tl.load(row + places, inside), inside)


def list_pages(lists: Lists, page_table: Tensor) -> Tensor:
    assert page_table.is_contiguous()
    sequences, row_pages = len(lists.rows), page_table.shape[1]
    pages = page_table.new_empty(sequences * row_pages)
    tensors = (page_table, lists.rows, lists.page_offsets, pages)
    launch(_list_pages, (sequences,), *tensors, row_pages, 256)
    return pages


def _padded(sequences: Sequences, size: int) -> Sequences:
    """Each padding token becomes a decode that reads one key of row 0."""
    rows, starts = np.zeros((2, size), np.int64)
    live = len(sequences.rows)
    rows[:live], starts[:live] = sequences.rows, sequences.starts
    return Sequences(rows, starts, np.ones_like(rows), np.arange(size), size)


class Planner(ABC):
    """The half of a backend that both kinds of attention share."""

    def __init__(self, attention_shape: AttentionShape) -> None:
        self.attention_shape = attention_shape
        self._mixed = Planned()
        self._decodes = functools.cache(self._plan_padding)

    @abstractmethod
    def plan_words(self, shape: StepShape, sequences: int) -> tuple[int, int]:
        """Room for the cached plan and the prefill plan."""

    @abstractmethod
    def plan_passes(self, sequences: Sequences, lists: Lists) -> Planned: ...

    def captures(self, shape: StepShape) -> bool:
        return not shape.mixed

    def words(self, shape: StepShape) -> int:
        if not shape.mixed:
            self._decodes(shape)  # now, because planning cannot happen during a capture
        return sum(size + -size % 4 for size in self._sizes(shape))

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        lists = self.lists(shape, buffer)
        if shape.mixed:
            self._mixed = self._write(sequences, lists)
        else:
            self._write(_padded(sequences, shape.tokens), lists)

    def planned(self, shape: StepShape) -> Planned:
        return self._mixed if shape.mixed else self._decodes(shape)

    def lists(self, shape: StepShape, buffer: Any) -> Lists:
        views, at = [], 0
        for size in self._sizes(shape):
            views.append(buffer[at : at + size])
            at += size + -size % 4
        return Lists(*views)

    def _sizes(self, shape: StepShape) -> tuple[int, ...]:
        count = (
            min(shape.tokens, self.attention_shape.max_sequences) if shape.mixed else shape.tokens
        )
        cached, prefill = self.plan_words(shape, count)
        return (count, count + 1, count, count + 1, count + 1, cached, prefill * shape.mixed)

    def _plan_padding(self, shape: StepShape) -> Planned:
        nothing = np.zeros(0, np.int64)
        padding = _padded(Sequences(nothing, nothing, nothing, nothing, 0), shape.tokens)
        buffer = np.zeros(sum(self._sizes(shape)) + 32, np.int32)
        return self._write(padding, self.lists(shape, buffer))

    def _write(self, sequences: Sequences, lists: Lists) -> Planned:
        count, decodes = len(sequences.rows), sequences.decodes
        page = self.attention_shape.page_size
        last = sequences.starts + sequences.counts - 1
        lists.rows[:count], lists.rows[count:] = sequences.rows, 0
        lists.page_offsets[0] = 0
        lists.page_offsets[1 : count + 1] = np.cumsum(last // page + 1)
        lists.page_offsets[count + 1 :] = lists.page_offsets[count]
        lists.last_page_lengths[:count] = last % page + 1
        lists.decode_offsets[: decodes + 1] = np.arange(decodes + 1)
        lists.prefill_offsets[0] = 0
        lists.prefill_offsets[1 : count - decodes + 1] = np.cumsum(sequences.counts[decodes:])
        return self.plan_passes(sequences, lists)
