"""A config's plan, with the memory that it takes."""

from dataclasses import dataclass

from msgspec import structs

from framework.architecture import Encoder
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.caching import host_pages
from framework.planner.choices import Choices
from framework.planner.determinism import made_deterministic
from framework.planner.encoders import plan_encoder
from framework.planner.fast_kernels import kernels_off
from framework.planner.hardware import Hardware
from framework.planner.images import with_images
from framework.planner.layer_limits import check_layer_limits
from framework.planner.memory import Memory, account, format_bytes
from framework.planner.plan import Plan
from framework.planner.source import Source
from framework.planner.speculation import plan_speculation
from framework.planner.weights import Layout


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A supported config, which may still be too large."""

    plan: Plan
    source: Source
    hardware: Hardware
    layout: Layout
    memory: Memory

    @property
    def shortfall(self) -> str | None:
        memory, hardware = self.memory, self.hardware
        if memory.fits:
            return None
        limit = f"memory_fraction={self.plan.memory_fraction} allows"
        if memory.budget_bytes == hardware.free_bytes:
            limit = "other programs leave"
        place = f"the {hardware.name}" if hardware.gpu else "in RAM"
        return (
            f"{self.plan.served_name} does not fit {place} "
            f"at {self.plan.parallel.sizes}: a rank needs {format_bytes(memory.needed_bytes)} "
            f"({format_bytes(memory.weight_bytes)} of weights, "
            f"{format_bytes(memory.workspace_bytes)} of workspace and KV for "
            f"{memory.needed_tokens:,} tokens), and {limit} {format_bytes(memory.budget_bytes)}"
        )


def assess(config: Config, source: Source, hardware: Hardware) -> Assessment:
    """Pure arithmetic: it reads no file, so it is cheap to try on many configs."""
    if config.task.name in ("bench", "eval", "tune") and not source.architecture.generates:
        raise ConfigError(
            f"task={config.task.name} needs a model that generates, and this one only embeds or "
            "scores; use task=serve"
        )
    if isinstance(source.architecture, Encoder):
        plan, layout, memory = plan_encoder(config, source, source.architecture, hardware)
        return Assessment(plan=plan, source=source, hardware=hardware, layout=layout, memory=memory)
    check_layer_limits(config, source.architecture)
    choices = Choices(config, source, hardware)
    layout = choices.layout()
    plan = with_images(config, source.architecture, choices.plan(layout))
    if config.deterministic:
        plan = made_deterministic(plan, bool(source.architecture.moe_layers))
    if source.speculation:
        plan = structs.replace(plan, speculation=plan_speculation(source.speculation, plan, layout))
    memory = account(plan, layout, hardware, max_len_is_fixed=config.model.max_len is not None)
    if config.cache.host_gb:
        pages = host_pages(config.cache.host_gb, memory.widest_page_bytes, plan, hardware)
        plan = structs.replace(plan, cache=structs.replace(plan.cache, host_pages=pages))
    if memory.fits and not hardware.gpu:
        plan = structs.replace(
            plan, cache=structs.replace(plan.cache, pool_tokens=memory.pool_tokens)
        )
    if (pool := plan.cache.pool_tokens) is not None:
        longest = plan.cache.longest(pool, plan.scheduler.max_batch_tokens)
        if longest < plan.max_len:
            reasons = plan.reasons | {"model.max_len": "all that the KV pool holds"}
            plan = structs.replace(plan, max_len=longest, reasons=reasons)
    notes = (*source.notes, *kernels_off(plan, layout, hardware))
    plan = structs.replace(plan, notes=notes)
    return Assessment(plan=plan, source=source, hardware=hardware, layout=layout, memory=memory)
