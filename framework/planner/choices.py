"""Replacing every "auto" of a config with a choice and its reason."""

from typing import Any, TypeVar

from msgspec import structs

from framework.architecture import Shard
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.all_reduce import choose_all_reduce
from framework.planner.backends import Needs, choose_backend, choose_ops
from framework.planner.cache_layout import choose_groups, stage_caches
from framework.planner.caching import choose_policy
from framework.planner.formats import Fp8
from framework.planner.hardware import Hardware
from framework.planner.parallelism import choose_parallelism
from framework.planner.plan import (
    AS_CONFIGURED,
    CachePlan,
    Dtype,
    LoraPlan,
    ParallelPlan,
    Plan,
    SchedulerPlan,
)
from framework.planner.quantization import choose_quantization
from framework.planner.source import Source
from framework.planner.weights import Layout

T = TypeVar("T")

BFLOAT16_MIN_SM = 80
DEFAULTS = {
    "cuda": {
        "cache.page_size": 64,
        "scheduler.max_batch_tokens": 8192,
        "scheduler.max_running": 256,
    },
    "cpu": {"cache.page_size": 16, "scheduler.max_batch_tokens": 512, "scheduler.max_running": 32},
}


class Choices:
    def __init__(self, config: Config, source: Source, hardware: Hardware) -> None:
        self.config, self.source, self.hardware = config, source, hardware
        self.reasons = {"device": hardware.reason}
        self.dtype = self._dtype()

    @property
    def served_name(self) -> str:
        """A preset goes by its own path, so that clients need not change with `quant`."""
        model = self.config.model
        return model.served_name or (model.preset or self.source.checkpoint).path

    def layout(self) -> Layout:
        layout, self.reasons["quant"] = choose_quantization(
            self.config, self.source, self.hardware, self.dtype
        )
        layout.check_fused_parts()
        return layout

    def plan(self, layout: Layout) -> Plan:
        config = self.config
        parallel, reasons = choose_parallelism(config, layout, self.hardware)
        self.reasons |= reasons
        max_len, scheduler = self._max_len(), self._scheduler()
        cache = self._cache(parallel, max_len)
        self._check_pool(cache, scheduler.max_batch_tokens)
        backends = self._backends(layout, cache, parallel)
        parallel, reasons = choose_all_reduce(config, parallel, self.hardware, backends["ops"])
        self.reasons |= reasons
        return Plan(
            checkpoint=self.source.checkpoint,
            served_name=self.served_name,
            device=self.hardware.device,
            dtype=self.dtype,
            memory_fraction=config.memory_fraction,
            seed=config.seed,
            cache_dir=config.cache_dir,
            quantization=layout.quantization,
            **backends,
            max_len=max_len,
            cache=cache,
            scheduler=scheduler,
            parallel=parallel,
            reasons=self.reasons,
        )

    def _because(self, key: str, value: T, reason: str) -> T:
        self.reasons[key] = reason
        return value

    def _or_default(self, key: str, value: int | None) -> int:
        if value is not None:
            return self._because(key, value, AS_CONFIGURED)
        where = "a GPU" if self.hardware.gpu else "the CPU"
        return self._because(key, DEFAULTS[self.hardware.device][key], f"the default on {where}")

    def _dtype(self) -> Dtype:
        asked = self.config.dtype
        too_old = self.hardware.why_older_than(BFLOAT16_MIN_SM)
        if asked == "bfloat16" and too_old:
            raise ConfigError(f"dtype=bfloat16 {too_old}")
        dtype: Dtype
        if asked != "auto":
            dtype, reason = asked, AS_CONFIGURED
        elif not self.hardware.gpu:
            dtype, reason = "float32", "the default on the CPU"
        elif self.source.checkpoint.stored_dtype == "float16":
            dtype, reason = "float16", "as the checkpoint is"
        elif too_old:
            dtype, reason = "float16", f"bfloat16 {too_old}"
        else:
            dtype, reason = "bfloat16", "the checkpoint's range, in 16 bits"
        return self._because("dtype", dtype, reason)

    def _backends(self, layout: Layout, cache: CachePlan, parallel: ParallelPlan) -> dict[str, Any]:
        config = self.config
        needs = Needs(
            architecture=layout.architecture,
            hardware=self.hardware,
            dtype=self.dtype,
            quantization=layout.quantization,
            page_size=cache.page_size,
            fp8_cache=cache.fp8,
            speculation=self.source.speculation is not None,
            parallel=parallel,
        )
        chosen = {"ops": choose_ops(needs)}
        for group in ("attention", "moe", "sampler"):
            option, known = getattr(config, group), getattr(config.catalog, group)
            chosen[group] = choose_backend(group, option, known, needs)
        lora = config.lora
        if lora.target:
            chosen["lora"] = choose_backend("lora", lora, {}, needs)
        elif lora.adapters:
            name = "triton" if self.hardware.gpu else "torch"
            raise ConfigError(f"lora.adapters needs a backend; use lora={name}")
        self.reasons |= {group: each.reason for group, each in chosen.items()}
        eager = {g: f"{g}={c.backend.name}" for g, c in chosen.items() if not c.capturable}
        if not layout.architecture.moe_layers:
            self.reasons["moe"] = "unused: the model has no experts"
            eager.pop("moe", None)
        for spec in (block.branch for block in layout.architecture.blocks):
            if not spec.capturable:
                eager["layer"] = f"the model's {type(spec).__name__}"
        padded = bool(self.hardware.gpu) and eager.keys() <= {"sampler"}
        if parallel.decode_dispatcher == "all_to_all":
            eager["parallel"] = "parallel.dispatcher=all_to_all"

        if not config.cuda_graphs:
            graphs = self._because("cuda_graphs", False, AS_CONFIGURED)
        elif not self.hardware.gpu:
            graphs = self._because("cuda_graphs", False, "they need a GPU")
        elif eager:
            why = f"{' and '.join(eager.values())} cannot be captured"
            graphs = self._because("cuda_graphs", False, why)
        else:
            graphs = self._because("cuda_graphs", True, "every backend can be captured")
        fields: dict[str, Any] = {group: each.backend for group, each in chosen.items()}
        if lora.target:
            fields["lora"] = LoraPlan(
                backend=fields["lora"],
                slots=lora.slots,
                max_rank=lora.max_rank,
                adapters=lora.adapters,
            )
        return fields | {"cuda_graphs": graphs, "padded_steps": padded}

    def _cache(self, parallel: ParallelPlan, max_len: int) -> CachePlan:
        cache = self.config.cache
        policy = choose_policy(cache, self.config.scheduler.order)
        page, pool = self._or_default("cache.page_size", cache.page_size), cache.pool_tokens
        if pool is None:
            reason = "what weights and workspace leave" if self.hardware.gpu else "a share of RAM"
        elif pool < max(page, 2):
            raise ConfigError(
                f"cache.pool_tokens={pool} is less than a page; use {max(page, 2)} or more"
            )
        else:
            reason = "rounded down to whole pages" if pool % page else AS_CONFIGURED
            pool -= pool % page
        self.reasons["cache.pool_tokens"] = reason
        fp8 = cache.dtype == "fp8"
        if fp8 and (why := Fp8.why_unsupported(self.hardware)):
            raise ConfigError(f"cache.dtype=fp8 {why}; use cache.dtype=auto")
        plan = CachePlan(
            reuse_prefixes=cache.reuse_prefixes,
            fp8=fp8,
            page_size=page,
            pool_tokens=pool,
            eviction=cache.eviction,
            write_policy=cache.write_policy,
            events=cache.events,
            target=policy.target,
            options=policy.options,
        )
        model, speculation = self.source.architecture, self.source.speculation
        draft = speculation.draft(model) if speculation else None
        caches = stage_caches(model, draft, Shard(0, parallel.layer_ranks))
        return structs.replace(plan, groups=choose_groups(caches, plan, self.dtype, max_len))

    def _check_pool(self, cache: CachePlan, chunk: int) -> None:
        pool, asked = cache.pool_tokens, self.config.model.max_len
        if pool is None or (needed := cache.pool_tokens_for(asked or 2, chunk)) <= pool:
            return
        if (longest := cache.longest(pool, chunk)) < 2:
            raise ConfigError(f"cache.pool_tokens={pool} holds no request; use {needed} or more")
        raise ConfigError(
            f"model.max_len={asked} is more than the KV pool holds; use "
            f"model.max_len={longest} or cache.pool_tokens={needed}"
        )

    def _max_len(self) -> int:
        asked, limit = self.config.model.max_len, self.source.architecture.max_positions
        if asked is None:
            return self._because("model.max_len", limit, "the model's context")
        if asked > limit:
            raise ConfigError(
                f"model.max_len={asked} is beyond the model's context; use model.max_len={limit}, "
                "or extend the context with rope_scaling in model.config_overrides"
            )
        return self._because("model.max_len", asked, AS_CONFIGURED)

    def _scheduler(self) -> SchedulerPlan:
        asked = self.config.scheduler
        tokens = self._or_default("scheduler.max_batch_tokens", asked.max_batch_tokens)
        running = self._or_default("scheduler.max_running", asked.max_running)
        if running > tokens:
            why = "each running request takes a token a step"
            if asked.max_running is None:
                running = self._because("scheduler.max_running", tokens, why)
            elif asked.max_batch_tokens is None:
                tokens = self._because("scheduler.max_batch_tokens", running, why)
            else:
                raise ConfigError(
                    f"scheduler.max_running={running} exceeds scheduler.max_batch_tokens, and "
                    f"{why}; use scheduler.max_running={tokens}"
                )
        return SchedulerPlan(
            max_batch_tokens=tokens,
            max_running=running,
            watchdog_seconds=asked.watchdog_seconds,
            order=asked.order,
        )
