"""The composed config as frozen types. Defaults and their meanings are in conf/."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from framework.config.forms import ReasoningForm, ToolForm
from framework.config.measuring import SloConfig, WorkloadConfig
from framework.config.server import ServerConfig
from framework.config.values import Count, Positive, Section, Text
from framework.errors import ConfigError

Device = Literal["auto", "cpu", "cuda"]
Routing = Literal["prefix_aware", "round_robin", "shortest_queue"]
AllReduce = Literal["auto", "triton", "nccl"]
Eviction = Literal["lru", "lfu"]
WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
QueueOrder = Literal["fcfs", "longest_prefix"]


class TaskConfig(Section, frozen=True, kw_only=True):
    name: str
    target: str
    options: dict[str, Any]  # the task's own keys, which it converts itself


class Preset(Section, frozen=True, kw_only=True):
    """A published model, known well enough to plan it offline."""

    path: Text
    config: dict[str, Any]
    quantized: dict[str, Text] = {}  # by format: the same model, published in that format


class ModelSection(Section, frozen=True, kw_only=True):
    path: Text | None
    revision: Text | None
    served_name: Text | None
    aliases: list[Text] | None
    max_len: Annotated[int, Meta(ge=2, le=2**31 - 1)] | None
    weights: Literal["checkpoint", "random"]
    chat_template: Text | None
    escape_special_tokens: bool | None
    images: bool | None
    max_image_tokens: Count | None
    reranker: Literal["qwen3"] | None
    tool_parser: str
    reasoning_parser: str
    config_overrides: dict[str, Any]
    generation_overrides: dict[str, Any]
    preset: Preset | None = None  # None whenever `path` is set


class Declared(Section, frozen=True, kw_only=True):
    """An option that names its declaration in Python."""

    name: str
    target: str | None = field(name="_target_", default=None)
    options: dict[str, Any] = {}  # the keys of its own, which that declaration checks


class Option(Declared, frozen=True, kw_only=True):
    """A backend, format or family. Without a target, it is auto."""

    prefer: tuple[str, ...] = ()  # the options that auto tries, in order


class QuantConfig(Option, frozen=True, kw_only=True):
    scheme: Text | None = None
    modules: dict[Text, Annotated[list[Text], Meta(min_length=1)]] | None = None


class SpeculativeConfig(Option, frozen=True, kw_only=True):
    path: Text | None
    tokens: Annotated[int, Meta(ge=1, le=15)]
    adaptive: bool


class LoraConfig(Option, frozen=True, kw_only=True):
    adapters: dict[Text, Text]
    slots: Annotated[int, Meta(ge=1, le=256)]
    max_rank: Annotated[int, Meta(ge=1, le=512)]


class CacheConfig(Declared, frozen=True, kw_only=True):
    reuse_prefixes: bool
    dtype: Literal["auto", "fp8"]
    page_size: Count | None
    pool_tokens: Count | None
    image_tokens: Count | None
    eviction: Eviction
    host_gb: Positive | None
    write_policy: WritePolicy
    events: Text | None

    def __post_init__(self) -> None:
        if self.page_size is not None and self.page_size.bit_count() != 1:
            nearest = 1 << self.page_size.bit_length() - 1
            raise ConfigError(
                f"cache.page_size={self.page_size}: use a power of two, such as {nearest}"
            )


class SchedulerConfig(Section, frozen=True, kw_only=True):
    max_batch_tokens: Count | None
    max_batch_patches: Count | None
    max_running: Count | None
    order: QueueOrder
    max_queued: Annotated[int, Meta(ge=0)]
    max_wait_seconds: Positive | None
    watchdog_seconds: Positive


class ParallelConfig(Declared, frozen=True, kw_only=True):
    routing: Routing
    dispatcher: Literal["auto", "standard", "all_to_all", "low_latency"]
    redundant_experts: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    expert_counts: Text | None
    share_device: bool
    all_reduce: AllReduce


class Gpu(Section, frozen=True, kw_only=True):
    name: str  # part of the name that the driver reports
    sm: Count
    memory_gib: Positive
    terabytes_per_second: Positive | None = None
    teraflops_16bit: Positive | None = None
    teraflops_8bit: Positive | None = None


class HardwareConfig(Section, frozen=True, kw_only=True):
    name: str
    device: Device
    gpu: Gpu | None = None  # None: ask this machine


class Catalog(Section, frozen=True, kw_only=True):
    """Every option on the search path, for `auto` to pick from and refusals to suggest."""

    family: dict[str, Option]  # by the model_type of config.json
    quant: dict[str, QuantConfig]
    attention: dict[str, Option]
    moe: dict[str, Option]
    sampler: dict[str, Option]
    hardware: dict[str, HardwareConfig]
    tool_form: dict[str, ToolForm]
    reasoning_form: dict[str, ReasoningForm]


class Config(Section, frozen=True, kw_only=True):
    device: Device
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    tp: Count
    pp: Count
    dp: Count
    memory_fraction: Annotated[float, Meta(gt=0, le=1)]
    cuda_graphs: bool
    deterministic: bool
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    cache_dir: Text
    prompt: str | None
    input: Text | None
    output: Text | None
    task: TaskConfig
    model: ModelSection
    quant: QuantConfig
    attention: Option
    moe: Option
    sampler: Option
    cache: CacheConfig
    speculative: SpeculativeConfig
    lora: LoraConfig
    scheduler: SchedulerConfig
    hardware: HardwareConfig
    server: ServerConfig
    parallel: ParallelConfig
    workload: WorkloadConfig
    slo: SloConfig
    catalog: Catalog

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp

    @property
    def asks_for_cpu(self) -> bool:
        return "cpu" in (self.device, self.hardware.device)


# The groups whose options may have keys of their own.
OPEN_GROUPS: dict[str, type[Declared]] = {
    "attention": Option,
    "moe": Option,
    "sampler": Option,
    "lora": LoraConfig,
    "cache": CacheConfig,
}
