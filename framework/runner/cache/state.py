"""Recurrent state on the device: what a step tells its layers, and how they reach the pool."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.arithmetic import cdiv, round_up
from framework.planner.cache_layout import Place
from framework.runner.cache.pool import DevicePool
from framework.spec.caches import State
from partita_kernels.attention.interface import Sequences, StepShape
from partita_kernels.recurrent.interface import CONTINUES, States, Work


class Sections(NamedTuple):
    """Of the metadata's buffer, on the host or the device. The last four are those of `Work`."""

    rows: Any  # with a spare last sequence, which takes the padding tokens
    bounds: Any
    owners: Any
    decodes: Any
    prefills: Any
    chunks: Any
    lengths: Any


class StateMetadata:
    def __init__(self, max_sequences: int, padding_row: int, chunk: int) -> None:
        self._max_sequences, self._padding_row, self._chunk = max_sequences, padding_row, chunk

    def captures(self, shape: StepShape) -> bool:
        return True

    def words(self, shape: StepShape) -> int:
        return sum(round_up(size, 4) for size in self._sizes(shape))

    def plan(self, shape: StepShape, sequences: Sequences, words: np.ndarray) -> None:
        # Attention takes each draft as a decode of its own. For a state they are one sequence.
        heads = np.flatnonzero(np.diff(sequences.rows, prepend=-1))
        rows, firsts = sequences.rows[heads], sequences.firsts[heads]
        counts = np.add.reduceat(sequences.counts, heads)
        decodes = (heads < sequences.decodes).sum()
        entries = np.stack((rows, firsts, counts, counts), axis=1)
        entries[:decodes, 3] = counts[:decodes] == 1
        own, used, live = self.sections(shape, words), len(rows), counts.sum()
        own.rows[:used], own.rows[used:] = rows, self._padding_row
        own.bounds[:used], own.bounds[used:] = firsts, live
        own.owners[:live], own.owners[live:] = np.repeat(np.arange(used), counts), len(own.rows) - 1
        own.decodes[:decodes], own.decodes[decodes:] = entries[:decodes], 0
        if shape.mixed:
            lists = entries[decodes:], self._in_chunks(entries[decodes:])
            for target, found in zip((own.prefills, own.chunks), lists, strict=True):
                target[: len(found)], target[len(found) :] = found, 0
            own.lengths[:] = [len(found) for found in lists]

    def sections(self, shape: StepShape, words: Any) -> Sections:
        sizes = self._sizes(shape)
        starts = itertools.accumulate((round_up(size, 4) for size in sizes), initial=0)
        flat = [words[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        flat[3:6] = (entries.reshape(len(entries) // 4, 4) for entries in flat[3:6])
        return Sections(*flat)

    def _sizes(self, shape: StepShape) -> Sections:
        decodes = min(shape.tokens, self._max_sequences)
        prefills = min(cdiv(shape.tokens, 2), self._max_sequences) * shape.mixed
        chunks = (shape.tokens // self._chunk + prefills) * shape.mixed
        lists = (4 * decodes, 4 * prefills, 4 * chunks)
        return Sections(decodes + 1, decodes + 2, shape.tokens, *lists, 2)

    def _in_chunks(self, prefills: np.ndarray) -> np.ndarray:
        each = (prefills[:, 2] + self._chunk - 1) // self._chunk
        chunks = np.repeat(prefills, each, axis=0)
        before = (np.arange(len(chunks)) - np.repeat(each.cumsum() - each, each)) * self._chunk
        chunks[:, 1] += before
        chunks[:, 2] = np.minimum(chunks[:, 2] - before, self._chunk)
        chunks[before > 0, 3] = CONTINUES
        return chunks


def states_at(place: Place, pool: DevicePool, table: Tensor) -> States:
    assert isinstance(place.spec, State)
    dtype = getattr(torch, place.spec.dtype) if place.spec.dtype else pool.dtype
    piece = place.pieces[0]
    first, offset = piece.page * pool.layout.planes + piece.plane, piece.offset // dtype.itemsize
    return States(pool.slab.view(dtype), table, first, offset, place.spec.shape)


class StepState:
    """A `StateView`."""

    def __init__(self, states: States, sections: Callable[[], Sections], mixed: bool) -> None:
        self.states, self._sections, self._mixed = states, sections, mixed

    @property
    def bounds(self) -> Tensor:
        return self._sections().bounds

    @property
    def owners(self) -> Tensor:
        return self._sections().owners

    @property
    def work(self) -> Work:
        own = self._sections()
        lists = (own.prefills, own.chunks, own.lengths) if self._mixed else ()
        return Work(own.decodes, *lists)

    def read(self) -> Tensor:
        return self.states.read(self._sections().rows)

    def write(self, states: Tensor) -> None:
        self.states.write(self._sections().rows, states)
