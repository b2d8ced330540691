"""What layers are built with, and what they are called with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from framework.parallel.group import Group
from framework.planner.plan import PLAIN, CacheScales, Dispatcher, ParallelPlan, Quantization
from framework.quant.format import Format
from framework.spec.rope import QueryScale, Rope
from framework.spec.tensors import Projection
from partita_kernels.attention.interface import AttentionMetadata
from partita_kernels.indexer.reference import Lookup
from partita_kernels.lora.interface import Factors, LoraBackend, Segments
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.ops import Ops
from partita_kernels.recurrent.interface import States, Work

Rows = tuple[Projection, range]  # a run of a projection's rows that one rank holds


@dataclass(frozen=True)
class ExpertParallelism:
    """The ranks that divide each layer's experts between them."""

    group: Group
    plan: ParallelPlan
    layers: dict[str, int]  # by a MoE layer's name: its place among those of the whole model
    rows_at_once: int  # bounds the memory of a rank that is sent far more than its share


@dataclass(frozen=True)
class AdapterRoom:
    """The room for LoRA adapters beside each projection that one may change."""

    backend: LoraBackend
    slots: int
    rank: int
    projections: frozenset[str]
    held: dict[tuple[Rows, ...], Factors] = field(default_factory=dict)  # as layers are built


@dataclass(frozen=True, eq=False)
class RopeTable:
    frequencies: Tensor
    gain: float


@dataclass(frozen=True, kw_only=True)
class Context:
    device: torch.device
    dtype: torch.dtype
    ops: Ops
    moe: MoeBackend
    group: Group
    quantization: Quantization
    formats: Mapping[str, Format]  # by `Backend.key`
    expert_parallel: ExpertParallelism | None = None  # None: `group` splits every expert
    adapters: AdapterRoom | None = None
    draft_rows: int = 0  # under speculation: so many leading tokens of a step may be drafts
    attends_in_pytorch: bool = False  # `attention=torch`, for layers with kernels of their own
    cache_scales: Mapping[str, CacheScales] = field(default_factory=dict)  # by layer, if it has any
    ropes: dict[Rope, RopeTable] = field(default_factory=dict)  # as layers are built

    def format_of(self, projections: Sequence[Projection]) -> Format:
        """Matrices that are held as one are quantised only if they agree on how."""
        keys = {self.quantization.format_of(projection).key for projection in projections}
        return self.formats[keys.pop() if len(keys) == 1 else PLAIN.key].holding(projections[0])

    def rope(self, spec: Rope) -> RopeTable:
        """Layers with equal ropes get one table, so that a step computes its angles once."""
        if spec not in self.ropes:
            frequencies = torch.tensor(spec.frequencies, device=self.device)
            self.ropes[spec] = RopeTable(frequencies, spec.gain)
        return self.ropes[spec]


class PagedView(NamedTuple):
    """A `Paged` cache in one step."""

    planes: tuple[Tensor, ...]  # keys and values, or latents: [pages, kv_heads, page_size, width]
    slots: Tensor  # where each token's entry goes
    angles: Tensor
    attention: AttentionMetadata  # None for an indexer's keys, and under sparse attention
    lookup: Lookup


class StateView(Protocol):
    """A `State` in one step. The number of sequences depends on the step's size alone: those
    beyond the real ones are padding, which may read and write anything."""

    @property
    def bounds(self) -> Tensor:
        """int32 [sequences + 1]: sequence i has the tokens from bounds[i] to the next."""

    @property
    def owners(self) -> Tensor:
        """int32 [tokens]: each token's sequence."""

    @property
    def states(self) -> States:
        """For kernels that reach into the pool themselves."""

    @property
    def work(self) -> Work:
        """The sequences, as those kernels take them."""

    def read(self) -> Tensor:
        """[sequences, *shape]: each one's state before its first token."""

    def write(self, states: Tensor) -> None:
        """Each one's state after its last token."""


class Caches(Protocol):
    """By the names that the layers' specs gave."""

    def paged(self, name: str, rope: RopeTable) -> PagedView: ...

    def set_choice(self, positions: Tensor) -> None:
        """int32 [tokens, top_k]: what sparse attention reads, until a later layer sets another."""

    def over_choice(self, name: str) -> AttentionMetadata: ...

    def state(self, name: str) -> StateView: ...

    def token_ids(self) -> Tensor: ...

    def query_gains(self, scale: QueryScale) -> Tensor:
        """float32 [tokens, 1, 1]"""

    def suffixed(self, suffix: str) -> "Caches": ...


class Batch(NamedTuple):
    """One step's tokens, flat. Rows past `live[0]` are padding, and may hold anything."""

    live: Tensor  # int32 [1]
    caches: Caches
    expert_ids: Tensor  # int32 [MoE layers, tokens * choices]: the routers write here
    dispatcher: Dispatcher = "standard"
    segments: Segments | None = None  # the tokens by adapter
    defers_last_block: bool = False
    residual: Tensor | None = None  # [tokens, hidden], as it enters the block that is running
    prelude: Tensor | None = None  # the result of the architecture's `prelude`
