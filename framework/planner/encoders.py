"""The plan of an encoder, which has no cache to size and few kernels to choose."""

from collections.abc import Iterator

from framework.architecture import Encoder, ModelConfig
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.backends import Needs, choose_ops
from framework.planner.choices import Choices
from framework.planner.hardware import Hardware
from framework.planner.memory import CUDA_CONTEXT_BYTES, Memory, budget_bytes
from framework.planner.parallelism import choose_parallelism
from framework.planner.plan import (
    AS_CONFIGURED,
    UNQUANTIZED,
    Backend,
    CachePlan,
    Plan,
    Quantization,
    SchedulerPlan,
)
from framework.planner.source import Source
from framework.planner.weights import Layout
from framework.spec.pooler import MODULES
from framework.spec.tensors import DTYPE_BYTES

UNUSED = Backend("none", "")
BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
RUNNING = {"cuda": 2048, "cpu": 128}  # rows stay taken while their steps are in flight


def plan_encoder(
    config: Config, source: Source, model: Encoder, hardware: Hardware
) -> tuple[Plan, Layout, Memory]:
    for asked, instead in _unsupported(config):
        raise ConfigError(f"{asked} is not for an encoder; use {instead}")
    choices = Choices(config, source, hardware)
    dtype, reasons = choices.dtype, choices.reasons
    layout = Layout(model, Quantization(stored=source.stored.format), {}, dtype)
    parallel, _ = choose_parallelism(config, layout, hardware)
    max_len = _max_len(config, model, ModelConfig(source.checkpoint.config), reasons)
    needs = Needs(
        architecture=model,
        hardware=hardware,
        dtype=dtype,
        quantization=layout.quantization,
        page_size=1 << (max_len - 1).bit_length(),
    )
    ops = choose_ops(needs)
    plan = Plan(
        checkpoint=source.checkpoint,
        served_name=choices.served_name,
        max_len=max_len,
        device=hardware.device,
        dtype=dtype,
        memory_fraction=config.memory_fraction,
        seed=config.seed,
        cache_dir=config.cache_dir,
        cuda_graphs=False,
        encoder=True,
        quantization=layout.quantization,
        ops=ops.backend,
        attention=UNUSED,
        moe=UNUSED,
        sampler=UNUSED,
        cache=CachePlan(reuse_prefixes=False, page_size=needs.page_size, pool_tokens=None),
        scheduler=_scheduler(config, max_len, hardware, reasons),
        parallel=parallel,
        reasons=reasons | {"ops": ops.reason},
        notes=source.notes,
    )
    step = plan.scheduler.max_batch_tokens * model.stack.workspace * DTYPE_BYTES[dtype]
    memory = Memory(
        budget_bytes=budget_bytes(plan, hardware),
        weight_bytes=layout.rank_bytes(),
        workspace_bytes=step + CUDA_CONTEXT_BYTES * bool(hardware.gpu),
    )
    return plan, layout, memory


def _unsupported(config: Config) -> Iterator[tuple[str, str]]:
    """Each setting that cannot be honoured, with one that can."""
    for key, size in (("tp", config.tp), ("pp", config.pp)):
        if size > 1:
            yield f"{key}={size}", f"{key}=1, and dp={size} for as many copies"
    options = {"quant": config.quant, "lora": config.lora, "speculative": config.speculative}
    for group, option in options.items():
        if option.name not in ("auto", UNQUANTIZED):
            yield f"{group}={option.name}", f"{group}=none"
    for key, value, usual in (
        ("attention", config.attention.name, "auto"),
        ("deterministic", config.deterministic, False),
        ("quant.modules", config.quant.modules, None),
        ("lora.adapters", config.lora.adapters, {}),
        ("cache.host_gb", config.cache.host_gb, None),
        ("cache.events", config.cache.events, None),
    ):
        if value != usual:
            yield f"{key}={value}", f"{key}={'null' if usual is None else str(usual).lower()}"


def _max_len(config: Config, model: Encoder, stored: ModelConfig, reasons: dict[str, str]) -> int:
    saved, asked = stored.section(MODULES), config.model.max_len
    trained = saved.section("transformer").get("max_seq_length") or saved.get("tokenizer_length")
    if asked and asked > model.context:
        raise ConfigError(
            f"model.max_len={asked} is beyond the model's context; "
            f"use model.max_len={model.context}"
        )
    if not asked and isinstance(trained, int) and 2 <= trained < model.context:
        reasons["model.max_len"] = "as sentence-transformers saved it"
        return trained
    reasons["model.max_len"] = AS_CONFIGURED if asked else "the model's context"
    return asked or model.context


def _scheduler(
    config: Config, max_len: int, hardware: Hardware, reasons: dict[str, str]
) -> SchedulerPlan:
    asked = config.scheduler
    tokens = asked.max_batch_tokens or max(BATCH_TOKENS[hardware.device], max_len)
    if tokens < max_len:
        raise ConfigError(
            f"scheduler.max_batch_tokens={tokens} must hold a whole input of an encoder; use "
            f"scheduler.max_batch_tokens={max_len} or model.max_len={tokens}"
        )
    for key in ("max_batch_tokens", "max_running"):
        reasons[f"scheduler.{key}"] = AS_CONFIGURED if getattr(asked, key) else "the default"
    return SchedulerPlan(
        max_batch_tokens=tokens,
        max_running=min(tokens, asked.max_running or RUNNING[hardware.device]),
        watchdog_seconds=asked.watchdog_seconds,
    )
