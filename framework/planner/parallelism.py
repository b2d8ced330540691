"""Choosing how the model is spread over ranks, and refusing spreads that cannot work."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import structs

from framework.architecture import Architecture, Projection
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.declarations import declared
from framework.planner.hardware import Hardware
from framework.planner.plan import AS_CONFIGURED, Dispatcher, Mode, ParallelPlan
from framework.planner.weights import Layout, distinct_weights

MOST_CPU_RANKS = 64  # on one machine: each is a process with its own torch


class Strategy:
    """What an option of `parallel` names."""

    modes: ClassVar[tuple[Mode, ...]]  # tried in this order


class Auto(Strategy):
    modes = ("tensor", "expert")


class Tensor(Strategy):
    modes = ("tensor",)


class Expert(Strategy):
    modes = ("expert",)


class DpAttention(Strategy):
    modes = ("dp_attention",)


def _modes(config: Config) -> tuple[Mode, ...]:
    asked = config.parallel
    by_name = {"auto": Auto, "tensor": Tensor, "expert": Expert, "dp_attention": DpAttention}
    if asked.target is None and asked.name in by_name:  # a user's copy of one of our files
        return by_name[asked.name].modes
    return tuple(declared("parallel", asked).modes)


def head_counts(architecture: Architecture) -> list[int]:
    """The units between which the layers are split."""
    split = [w for w, _ in distinct_weights(architecture) if isinstance(w, Projection) and w.split]
    return [weight.heads for weight in split if weight.heads] or [MOST_CPU_RANKS]


def choose_parallelism(
    config: Config, layout: Layout, hardware: Hardware
) -> tuple[ParallelPlan, dict[str, str]]:
    """The plan, and the reasons for it by config key."""
    asked, architecture, modes = config.parallel, layout.architecture, _modes(config)
    if "tensor" not in modes and not architecture.moe_layers:
        instead = f"dp={config.tp} tp=1" if "dp_attention" in modes else "parallel=tensor"
        raise ConfigError(f"parallel={asked.name} needs a model with experts; use {instead}")
    if config.pp > 1 and architecture.prelude:
        raise ConfigError(f"pp={config.pp}: every layer here reads the embeddings; use pp=1")
    if config.pp > (most := max(1, len(architecture.stage_starts))):
        shared = "indexer" if any(each.follows_on for each in architecture.attentions) else "KV"
        units = (
            "layers" if most == architecture.layers else f"runs of layers that share no {shared}"
        )
        if architecture.reads_token_ids and most < architecture.layers:
            units = "layers, of which those up to the last that reads token ids count as one"
        raise ConfigError(f"pp={config.pp} is more than the model's {units}; pp can be 1 to {most}")
    if "dp_attention" in modes and config.pp > 1:
        raise ConfigError(f"pp={config.pp} cannot be combined with parallel=dp_attention; use pp=1")
    plan, reason = _choose_mode(config, layout)
    _check_expert_keys(config, plan, layout)
    _check_devices(plan, hardware)
    decode, prefill, why = _choose_dispatchers(config, plan)
    plan = structs.replace(plan, decode_dispatcher=decode, prefill_dispatcher=prefill)
    return plan, {"parallel": reason, "parallel.dispatcher": why}


def _expert_keys(config: Config) -> list[str]:
    """The keys in use that only whole experts can honour."""
    asked = config.parallel
    used = {
        "parallel.dispatcher": asked.dispatcher != "auto",
        "parallel.redundant_experts": asked.redundant_experts,
        "parallel.expert_counts": asked.expert_counts,
    }
    return [key for key, value in used.items() if value]


def _candidates(config: Config, layout: Layout, tp: int) -> Iterator[ParallelPlan]:
    asked = config.parallel
    plan = ParallelPlan(
        tp=tp,
        pp=config.pp,
        dp=config.dp,
        routing=asked.routing,
        redundant_experts=asked.redundant_experts,
        share_device=asked.share_device,
    )
    modes = _modes(config)
    whole = [mode for mode in modes if mode != "tensor" and layout.architecture.moe_layers]
    for mode in modes:
        if mode in whole or (mode == "tensor" and not (whole and _expert_keys(config))):
            yield structs.replace(plan, mode=mode)


def _choose_mode(config: Config, layout: Layout) -> tuple[ParallelPlan, str]:
    refusal = None
    for plan in _candidates(config, layout, config.tp):
        if why := layout.why_unsplittable(plan):
            refusal = why
        elif len(_modes(config)) == 1:
            return plan, AS_CONFIGURED
        elif plan.mode == "tensor":
            return plan, "every layer can be split" if plan.tp > 1 else "there is nothing to split"
        elif refusal:
            return plan, f"parallel=tensor {refusal}"
        else:
            return plan, f"{_expert_keys(config)[0]} needs whole experts"
    architecture = layout.architecture
    most = max(head_counts(architecture))
    if "dp_attention" in _modes(config):
        experts = min(moe.experts for moe in architecture.moe_layers)
        raise ConfigError(f"tp={config.tp} {refusal}; tp can be 1 to {experts}")
    sizes = [
        str(tp)
        for tp in range(1, most + 1)
        if not all(map(layout.why_unsplittable, _candidates(config, layout, tp)))
    ]
    raise ConfigError(f"tp={config.tp} {refusal}; tp can be {', '.join(sizes)}")


def _check_expert_keys(config: Config, plan: ParallelPlan, layout: Layout) -> None:
    moe_layers = layout.architecture.moe_layers
    if (keys := _expert_keys(config)) and not plan.expert_parallel:
        remedy = "use parallel=expert" if moe_layers else "this model has none, so leave it out"
        raise ConfigError(f"{keys[0]} is for ranks that hold whole experts; {remedy}")
    most = min((moe.experts * (plan.tp - 1) for moe in moe_layers), default=0)
    if plan.redundant_experts > most:
        raise ConfigError(
            f"parallel.redundant_experts={plan.redundant_experts} would give a rank an expert "
            f"twice at tp={plan.tp}; use at most {most}"
        )


def _check_devices(plan: ParallelPlan, hardware: Hardware) -> None:
    on_node = hardware.ranks_on_node(plan.ranks)
    if hardware.gpu and not plan.share_device:
        if hardware.gpu_count is not None and on_node > hardware.gpu_count:
            where = f" on each of {hardware.nodes} nodes" if hardware.nodes > 1 else ""
            raise ConfigError(
                f"{plan.sizes} needs {on_node} GPUs{where}, and {hardware.gpu_count} can be seen; "
                f"keep dp * pp * tp at {hardware.gpu_count * hardware.nodes} or less, add nodes "
                "with torchrun, or test with parallel.share_device=true"
            )
    elif on_node > MOST_CPU_RANKS:
        raise ConfigError(
            f"{plan.sizes} would start {on_node} processes on one machine; keep dp * pp * tp at "
            f"{MOST_CPU_RANKS * hardware.nodes} or less"
        )


def _choose_dispatchers(config: Config, plan: ParallelPlan) -> tuple[Dispatcher, Dispatcher, str]:
    """For steps that only decode, and for the others."""
    asked = config.parallel.dispatcher
    if asked != "auto":
        return asked, asked, AS_CONFIGURED
    if plan.mode == "dp_attention" and plan.tp > 1:
        return "low_latency", "all_to_all", "graphs for decode, and the fewest bytes for prefill"
    return "standard", "standard", "every rank already has every token"
