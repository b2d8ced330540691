"""The planner's verdict: everything that a rank needs, with no "auto" left and no secrets."""

import pkgutil
import re
from bisect import bisect_right
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from framework.architecture import Architecture, DraftSpec, ModelConfig, Projection
from framework.architecture.heads import with_head
from framework.arithmetic import cdiv
from framework.config.schema import AllReduce, Eviction, QueueOrder, Routing, WritePolicy
from framework.control import ExpertCounts
from framework.planner.storage import Storage
from framework.spec.tensors import TableShard
from framework.spec.wrappers import DECODER, HEAD

UNQUANTIZED = "none"
AS_CONFIGURED = "as configured"  # the reason for a choice that the user made

Dtype = Literal["float32", "bfloat16", "float16"]
Mode = Literal["tensor", "expert", "dp_attention"]
Dispatcher = Literal["standard", "all_to_all", "low_latency"]


class Checkpoint(Struct, frozen=True, kw_only=True):
    path: str  # an absolute folder, or a hub id
    revision: str | None = None
    random_weights: bool = False
    family: str  # dotted name of the function that describes this architecture
    config: dict[str, Any]  # config.json, with the user's overrides

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    def architecture(self, config: ModelConfig | None = None) -> Architecture:
        """A caller that wants to know which keys are read passes its own view of `config`."""
        config = config or ModelConfig(self.config)
        return with_head(pkgutil.resolve_name(self.family)(config), config)


class Backend(Struct, frozen=True):
    name: str
    target: str  # dotted name of the implementation, imported by the ranks alone
    options: dict[str, Any] = {}  # the option's own keys

    @property
    def key(self) -> str:
        """Tells the schemes of one format apart."""
        return f"{self.name} {self.target} {self.options}"


PLAIN = Backend(UNQUANTIZED, "framework.quant.unquantized.Unquantized")


class Quantization(Struct, frozen=True, kw_only=True):
    name: str = UNQUANTIZED  # the format in memory
    target: str = PLAIN.target
    options: dict[str, Any] = {}  # of the target
    scheme: str | None = None
    stored: str = UNQUANTIZED  # the format on disk
    storage: Storage = Storage()
    skip: tuple[str, ...] = ()  # regular expressions, each for a module's whole name on disk
    mixed: tuple[tuple[str, Backend], ...] = ()  # the same, for those stored in another format
    prefix: str = DECODER  # of those names
    modules: tuple[tuple[str, Backend], ...] = ()  # the user's patterns, with their formats
    head: Backend = PLAIN  # the format of lm_head, to which `name` does not apply

    @property
    def formats(self) -> list[Backend]:
        others = (format for _, format in (*self.modules, *self.mixed))
        head = [self.head] * (self.head != PLAIN)
        return [Backend(self.name, self.target, self.options), *others, *head]

    def format_of(self, projection: Projection) -> Backend:
        if projection.name == HEAD:
            return self.head
        return self.format_named(projection.name) if projection.quantizable else PLAIN

    def rounds(self, shard: TableShard) -> bool:
        """Whether the table is held in FP8."""
        return self.format_named(shard.table).name != UNQUANTIZED

    def format_named(self, module: str) -> Backend:
        for pattern, format in self.modules:
            if re.fullmatch(pattern, module):
                return format
        if self.prefix != DECODER and module.startswith(DECODER):
            module = self.prefix + module.removeprefix(DECODER)
        if any(re.fullmatch(pattern, module) for pattern in self.skip):
            return PLAIN
        own = (format for pattern, format in self.mixed if re.fullmatch(pattern, module))
        return next(own, None) or Backend(self.name, self.target, self.options)


class CacheGroupPlan(Struct, frozen=True):
    """The layers whose cache lives equally long. A block holds a page of tokens, or one state."""

    kind: Literal["full", "window", "state"] = "full"
    pages: int = 1  # of the pool, in a block
    window: int = 0

    def most_blocks(self, positions: int, chunk: int, page_size: int) -> int:
        """The most that a request holds at once, while it computes `chunk` tokens a step."""
        if self.kind == "state":
            return 1
        blocks = cdiv(positions, page_size)
        if self.kind == "full":
            return blocks
        # A window's ends are ragged, and it is trimmed by what the host has seen.
        return min(blocks, cdiv(self.window, page_size) + cdiv(chunk, page_size) + 2)


class CacheScales(NamedTuple):
    """A layer's keys and values are its FP8 cache's entries times these."""

    keys: float = 1.0
    values: float = 1.0


class CachePlan(Struct, frozen=True, kw_only=True):
    reuse_prefixes: bool
    fp8: bool = False  # otherwise keys and values have the model's dtype
    scales: dict[str, CacheScales] = {}  # by layer; a rank reads them from the checkpoint
    page_size: int
    pool_tokens: int | None  # whole pages; None takes what `memory_fraction` leaves on a GPU
    eviction: Eviction = "lru"
    host_pages: int = 0  # 0: there is no host tier
    write_policy: WritePolicy = "write_through"
    events: str | None = None
    groups: tuple[CacheGroupPlan, ...] = (CacheGroupPlan(),)  # full, then windows, then state
    target: str = "framework.cache.tiered.build_pool"
    options: dict[str, Any] = {}

    @property
    def has_state(self) -> bool:
        return self.groups[-1].kind == "state"

    @property
    def pages_a_block(self) -> int:
        """What `page_size` tokens take over all groups."""
        return max(1, sum(group.pages for group in self.groups if group.kind != "state"))

    def pool_pages(self, pool_tokens: int) -> int:
        """A pool is measured in the tokens that it would hold if every layer kept them all."""
        return pool_tokens // self.page_size * self.pages_a_block

    def tokens_in(self, pages: int) -> int:
        return pages // self.pages_a_block * self.page_size

    def pool_tokens_for(self, positions: int, chunk: int, restoring: bool = True) -> int:
        """The least pool for one request. `restoring`: it may start from a state's snapshot."""
        copies = 1 + (restoring and self.reuse_prefixes)
        pages = sum(
            group.most_blocks(positions, chunk, self.page_size)
            * group.pages
            * (copies if group.kind == "state" else 1)
            for group in self.groups
        )
        return cdiv(pages, self.pages_a_block) * self.page_size

    def requests_held(self, pool_tokens: int, positions: int, chunk: int) -> int:
        """How many of that length fit, while one computes a chunk and the rest decode."""
        each = self.pool_tokens_for(positions, 1, restoring=False)
        return max(0, (pool_tokens - self.pool_tokens_for(positions, chunk)) // each + 1)

    def longest(self, pool_tokens: int, chunk: int) -> int:
        """The most positions of a request that has the pool to itself."""
        lengths = range(1, 2**31)
        return bisect_right(lengths, pool_tokens, key=lambda n: self.pool_tokens_for(n, chunk))


class SchedulerPlan(Struct, frozen=True, kw_only=True):
    max_batch_tokens: int
    max_running: int  # at most max_batch_tokens
    watchdog_seconds: float
    order: QueueOrder = "fcfs"
    max_image_tokens: int = 0  # of the images that begin in one step; one image always may
    whole_images: bool = False  # no chunk ends inside one


class SpeculationPlan(Struct, frozen=True, kw_only=True):
    method: str
    tokens: int
    adaptive: bool
    step_tokens: int  # the most draft tokens in a step, over all requests
    checkpoint: Checkpoint | None = None  # of a draft that is not part of the model's
    own_embedding: bool = False  # whether that checkpoint has one
    # Estimates, in steps of one token: a draft pass, and steps of 1, 2, 4, ... tokens.
    draft_cost: float = 0.0
    one_pass: bool = False  # one pass makes a whole draft; otherwise each token takes one
    step_costs: tuple[float, ...] = ()

    def draft(self, model: Architecture) -> DraftSpec | None:
        """None when drafts are looked up in the request's own tokens."""
        if self.checkpoint is None:
            return model.draft if self.method == "mtp" else None
        describe = pkgutil.resolve_name(self.checkpoint.family)
        draft: DraftSpec = describe(ModelConfig(self.checkpoint.config), model)
        return draft if self.own_embedding else replace(draft, embedding=None)


class ImagePlan(Struct, frozen=True, kw_only=True):
    max_tokens: int | None  # to which a picture is shrunk; None: as its processor says
    pass_tokens: int  # the most image tokens in one pass of the tower
    cache_tokens: int
    workspace_bytes: int  # of such a pass, by an estimate
    held_bytes: int  # by the cache, and by a step's features


class LoraPlan(Struct, frozen=True, kw_only=True):
    backend: Backend
    slots: int
    max_rank: int
    adapters: dict[str, str]  # folders by name; their ids count from 1 in this order


class ParallelPlan(Struct, frozen=True, kw_only=True):
    """Ranks are numbered (replica * pp + stage) * tp + place in the stage."""

    mode: Mode = "tensor"
    tp: int = 1
    pp: int = 1
    dp: int = 1
    routing: Routing = "prefix_aware"
    decode_dispatcher: Dispatcher = "standard"
    prefill_dispatcher: Dispatcher = "standard"  # for every step that holds a prefill
    redundant_experts: int = 0
    expert_counts: ExpertCounts | None = None
    share_device: bool = False
    all_reduce: AllReduce = "nccl"  # "auto" stays: only the ranks can time the two

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp

    @property
    def sizes(self) -> str:
        others = (f" {key}={size}" for key, size in (("pp", self.pp), ("dp", self.dp)) if size > 1)
        return f"tp={self.tp}{''.join(others)}"

    @property
    def expert_parallel(self) -> bool:
        return self.mode != "tensor"

    @property
    def layer_ranks(self) -> int:
        """The ranks that split attention, dense MLPs and the vocabulary."""
        return 1 if self.mode == "dp_attention" else self.tp

    @property
    def leads(self) -> range:
        """The ranks that have a scheduler, each with its own requests and KV pool."""
        return range(0, self.ranks, self.pp * self.layer_ranks)

    def dispatcher(self, mixed: bool) -> Dispatcher:
        return self.prefill_dispatcher if mixed else self.decode_dispatcher

    def sizes_vary(self, mixed: bool) -> bool:
        """Whether the host waits for the routers in such a step, which rules out a graph."""
        return self.dispatcher(mixed) == "all_to_all"

    def expert_slots(self, experts: int) -> int:
        """How many whole experts of a layer each rank holds."""
        return cdiv(experts + self.redundant_experts, self.tp)


class Launch(Struct, frozen=True, kw_only=True):
    """This process's place among those that torchrun started. Each starts its share of ranks."""

    index: int = 0  # the first one serves
    count: int = 1
    local_index: int = 0  # among those on this node
    local_count: int = 1
    store_host: str = ""
    store_port: int = 0
    store_exists: bool = False  # otherwise rank 0 opens it
    attempt: int = 0  # torchrun's store outlives a restart

    @property
    def nodes(self) -> int:
        return max(1, self.count // self.local_count)

    def ranks_of(self, index: int, ranks: int) -> range:
        share = ranks // self.count
        return range(index * share, (index + 1) * share)


class Plan(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    served_name: str
    max_len: int
    device: Literal["cpu", "cuda"]
    dtype: Dtype
    memory_fraction: float
    seed: int
    cache_dir: str
    cuda_graphs: bool
    padded_steps: bool = False  # to a few shapes, whose kernels are compiled at start-up
    deterministic: bool = False
    encoder: bool = False  # it then has no cache, graphs, sampler or backends
    quantization: Quantization
    ops: Backend  # norms, rope, activations and dense GEMMs
    attention: Backend
    moe: Backend
    sampler: Backend
    cache: CachePlan
    scheduler: SchedulerPlan
    speculation: SpeculationPlan | None = None
    lora: LoraPlan | None = None
    images: ImagePlan | None = None
    parallel: ParallelPlan = ParallelPlan()
    launch: Launch = Launch()
    reasons: dict[str, str] = {}  # by config key: why each choice was made
    notes: tuple[str, ...] = ()  # what a user should know beforehand; the log repeats them

    @property
    def tp(self) -> int:
        return self.parallel.tp

    @property
    def max_decodes(self) -> int:
        """The most in one step. Each draft token is verified as a decode of its own."""
        drafted = self.speculation.step_tokens if self.speculation else 0
        return self.scheduler.max_running + drafted
