"""What each kind of cache must know of a step, and the view of them all that layers get."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from torch import Tensor

from framework.arithmetic import round_up
from framework.layers.context import Context, PagedView, RopeTable
from framework.planner.plan import Plan
from framework.runner.cache.pool import DevicePool
from framework.runner.cache.state import Sections, StateMetadata, StepState, states_at
from framework.runner.tables import TableKey, Tables
from framework.spec.caches import Paged
from framework.spec.rope import QueryScale
from partita_kernels.attention.interface import (
    AttentionBackend,
    AttentionMetadata,
    AttentionShape,
    Sequences,
    StepShape,
)
from partita_kernels.embedding.reference import Located, RopeShifts
from partita_kernels.indexer.reference import Lookup
from partita_kernels.ngram_table.reference import History
from partita_kernels.recurrent.interface import chunk_tokens

BackendFactory = Callable[[AttentionShape], AttentionBackend]


class CacheMetadata:
    """A backend for each shape of attention among the named caches, and one for their recurrent
    states. Each backend writes its own section of one buffer."""

    def __init__(
        self,
        names: Iterable[str],
        pool: DevicePool,
        tables: Tables,
        context: Context,
        plan: Plan,
        backend: BackendFactory,
    ) -> None:
        self.pool, self.tables, self.context = pool, tables, context
        # By shape, and by whether the cache group has a window.
        self.attention: dict[tuple[AttentionShape, bool], AttentionBackend] = {}
        self.section_of: dict[str, int] = {}
        has_state = False
        for name in names:
            place = pool.layout.places[name]
            if not isinstance(place.spec, Paged):
                has_state = True
                continue
            if not place.spec.attended:
                continue
            windowed = plan.cache.groups[place.group].kind == "window"
            key = _attention_shape(place.spec, context, plan), windowed
            if key not in self.attention:
                self.attention[key] = backend(key[0])
            self.section_of[name] = list(self.attention).index(key)
        self.backends: list[Any] = list(self.attention.values())
        self._windowed = [windowed for _, windowed in self.attention]
        if has_state:
            rows, chunk = plan.scheduler.max_running, chunk_tokens(context.dtype)
            self.backends.append(StateMetadata(rows, tables.padding_row, chunk))
            self._windowed.append(False)
        self.sections = functools.cache(self._sections)

    def captures(self, shape: StepShape) -> bool:
        return all(backend.captures(shape) for backend in self.backends)

    def size(self, shape: StepShape) -> int:
        """Of the buffer, in int32."""
        return max((section.stop for section in self.sections(shape)), default=0)

    def plan(self, shape: StepShape, sequences: Sequences, buffer: np.ndarray) -> None:
        parts = zip(self.backends, self._windowed, self.sections(shape), strict=True)
        for backend, windowed, section in parts:
            backend.plan(shape, _within_rows(sequences) if windowed else sequences, buffer[section])

    def _sections(self, shape: StepShape) -> list[slice]:
        sizes = [backend.words(shape) for backend in self.backends]
        starts = itertools.accumulate((round_up(size, 4) for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def _attention_shape(spec: Paged, context: Context, plan: Plan) -> AttentionShape:
    return AttentionShape(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        latent=spec.latent is not None,
        page_size=plan.cache.page_size,
        max_sequences=plan.max_decodes,
        dtype=context.dtype,
        fp8=plan.cache.fp8,
        max_len=plan.max_len,
        loose=plan.speculation is not None,
        window=spec.window if spec.window and spec.window < plan.max_len else None,
        top_k=spec.top_k,
        **(spec.latent._asdict() if spec.latent else {}),
    )


def _within_rows(sequences: Sequences) -> Sequences:
    """Under a window, requests with the same prefix hold different parts of it. So only the draft
    tokens of one request may share their reads."""
    if sequences.shared is None:
        return sequences
    same_row = np.diff(sequences.rows[: sequences.decodes], prepend=-1) == 0
    return sequences._replace(shared=sequences.shared * same_row)


class _Choice:
    """The positions that the latest indexer chose, and the attention metadata bound to them."""

    positions: Tensor
    bound: dict[tuple[int, TableKey], AttentionMetadata]


class StepCaches:
    """One forward pass's view. What several layers need is computed when the first one asks."""

    def __init__(
        self,
        metadata: CacheMetadata,
        shape: StepShape,
        rows: Tensor,
        positions: Tensor,
        buffer: Tensor | None,
    ) -> None:
        """Without the metadata's `buffer`, layers can write their KV but not attend."""
        self._metadata, self._pool, self._tables = metadata, metadata.pool, metadata.tables
        self._shape, self._rows, self._positions, self._buffer = shape, rows, positions, buffer
        self._suffix = ""
        self._located: dict[tuple[TableKey, RopeTable], Located] = {}
        self._bound: dict[tuple[int, TableKey], AttentionMetadata] = {}
        self._choice = _Choice()  # suffixed views share it
        self._query_gains: dict[QueryScale, Tensor] = {}
        self._state_sections: Sections | None = None
        self.await_plane: Callable[[int], None] | None = None  # while the host tier fills them
        self.rope_shifts: RopeShifts | None = None
        self.seen_up_to = positions  # the last position that each token attends to
        # Wraps a backend's attention, given its page table, before the layers get it.
        self.amend: Callable[[AttentionMetadata, Tensor], AttentionMetadata] | None = None

    def suffixed(self, suffix: str) -> "StepCaches":
        view = copy.copy(self)
        view._suffix = suffix
        return view

    def token_ids(self) -> Tensor:
        """From the launch that the first attention layer needs anyway, if there is one."""
        name = next(iter(self._metadata.section_of), None)
        rope = next(iter(self._metadata.context.ropes.values()), None)
        if name and rope:
            return self._locate(self._pool.table_keys[name], rope).ids
        return self._tables.tokens[self._rows, self._positions]

    def token_history(self) -> History:
        return History(self._tables.tokens, self._rows, self._positions)

    def query_gains(self, scale: QueryScale) -> Tensor:
        if scale not in self._query_gains:
            periods = (self._positions[:, None, None] + scale.shift) // scale.period
            self._query_gains[scale] = periods.float().log1p_().mul_(scale.beta).add_(1)
        return self._query_gains[scale]

    def paged(self, name: str, rope: RopeTable) -> PagedView:
        key = self._arrive(name := name + self._suffix)
        _, slots, angles = self._locate(key, rope)
        spec, attention = self._pool.layout.places[name].spec, cast(AttentionMetadata, None)
        if isinstance(spec, Paged) and spec.attended and not spec.top_k:
            attention = self._bind(self._metadata.section_of[name], key)
        return PagedView(self._pool.planes[name], slots, angles, attention, self._lookup(key))

    def set_choice(self, positions: Tensor) -> None:
        self._choice.positions, self._choice.bound = positions, {}

    def over_choice(self, name: str) -> AttentionMetadata:
        name, choice = name + self._suffix, self._choice
        section, key = self._metadata.section_of[name], self._pool.table_keys[name]
        if (section, key) not in choice.bound:
            kernels = self._metadata.context.ops.modules["indexer"]
            slots = kernels.slots_of(choice.positions, self._lookup(key))
            choice.bound[section, key] = self._bind_table(section, slots)
        return choice.bound[section, key]

    def state(self, name: str) -> StepState:
        table = self._tables.pages[self._arrive(name := name + self._suffix)]
        states = states_at(self._pool.layout.places[name], self._pool, table)
        return StepState(states, self._sections_of_states, self._shape.mixed)

    def _sections_of_states(self) -> Sections:
        if self._state_sections is None:
            assert self._buffer is not None
            own = self._buffer[self._metadata.sections(self._shape)[-1]]
            self._state_sections = self._metadata.backends[-1].sections(self._shape, own)
        return self._state_sections

    def _arrive(self, name: str) -> TableKey:
        if self.await_plane:
            self.await_plane(max(piece.plane for piece in self._pool.layout.places[name].pieces))
        return self._pool.table_keys[name]

    def _locate(self, key: TableKey, rope: RopeTable) -> Located:
        if (key, rope) not in self._located:
            self._located[key, rope] = self._metadata.context.ops.embedding.locate(
                self._rows,
                self._positions,
                token_table=self._tables.tokens,
                page_table=self._tables.pages[key],
                page_size=self._tables.page_size,
                frequencies=rope.frequencies,
                gain=rope.gain,
                shifts=self.rope_shifts,
            )
        return self._located[key, rope]

    def _bind(self, section: int, key: TableKey) -> AttentionMetadata:
        if self._buffer is None:
            return cast(AttentionMetadata, None)
        if (section, key) not in self._bound:
            bound = self._bind_table(section, table := self._tables.pages[key])
            self._bound[section, key] = self.amend(bound, table) if self.amend else bound
        return self._bound[section, key]

    def _bind_table(self, section: int, table: Tensor) -> AttentionMetadata:
        assert self._buffer is not None
        own = self._buffer[self._metadata.sections(self._shape)[section]]
        backend: AttentionBackend = self._metadata.backends[section]
        return backend.bind(self._shape, own, self.seen_up_to, table)

    def _lookup(self, key: TableKey) -> Lookup:
        return Lookup(self._rows, self._positions, self._tables.pages[key], self._tables.page_size)
