"""An assessment as text for people, and as plain values for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from framework.config.schema import Config
from framework.planner.assessment import Assessment
from framework.planner.memory import format_bytes
from framework.planner.plan import AS_CONFIGURED, ParallelPlan
from framework.planner.quantization import stored_layout
from framework.planner.roofline import roofline

FIGURES = (
    "download_bytes",
    "budget_bytes_per_rank",
    "weight_bytes_per_rank",
    "workspace_bytes_per_rank",
    "kv_bytes_per_token_per_rank",
    "kv_tokens",
    "roofline",
    "plan",
)


def as_values(config: Config, assessment: Assessment | None) -> dict[str, Any]:
    """The same keys in every case: an unsupported config has nulls."""
    if assessment is None:
        return {"fits": False} | dict.fromkeys(FIGURES)
    memory = assessment.memory
    limits = roofline(assessment) if memory.fits else None
    return {
        "fits": memory.fits,
        "download_bytes": _download_bytes(config, assessment),
        "budget_bytes_per_rank": memory.budget_bytes,
        "weight_bytes_per_rank": memory.weight_bytes,
        "workspace_bytes_per_rank": memory.workspace_bytes,
        "kv_bytes_per_token_per_rank": memory.token_bytes,
        "kv_tokens": memory.pool_tokens,
        "roofline": limits and asdict(limits),
        "plan": msgspec.to_builtins(assessment.plan),
    }


def as_text(config: Config, assessment: Assessment) -> str:
    sections = [
        _section("Checkpoint", _checkpoint_rows(config, assessment)),
        _section("Choices", _choice_rows(assessment)),
        _section(
            f"Memory of each rank, on the {assessment.hardware.name}", _memory_rows(assessment)
        ),
    ]
    if assessment.memory.fits and (limits := roofline(assessment)):
        rows = [
            ("prefill", f"{limits.prefill:,}"),
            ("decode, 1 request", f"{limits.decode_alone:,}"),
            (f"decode, {limits.batch} requests", f"{limits.decode_batched:,}"),
        ]
        title = (
            f"Roofline, an estimate: at most so many tokens/s at a context of {limits.context:,}"
        )
        sections.append(_section(title, rows))
    if notes := assessment.plan.notes:
        sections.append("\n".join(["Notes", *(f"  {note}" for note in notes), ""]))
    return "\n".join(sections)


def _section(title: str, rows: Sequence[Sequence[str]]) -> str:
    width = max(len(row[1]) for row in rows)
    lines = (f"  {key:28}{value:{width}}  {''.join(note)}".rstrip() for key, value, *note in rows)
    return "\n".join([title, *lines, ""])


def _download_bytes(config: Config, assessment: Assessment) -> int:
    """From the shapes, since the hub is not asked. Unused draft layers are left out."""
    source = assessment.source
    if source.on_disk or source.checkpoint.random_weights:
        return 0
    dtype = "float32" if source.checkpoint.stored_dtype == "float32" else "bfloat16"
    return stored_layout(config, source, dtype).rank_bytes()


def _checkpoint_rows(config: Config, assessment: Assessment) -> list[tuple[str, str]]:
    source, quantization = assessment.source, assessment.plan.quantization
    checkpoint = source.checkpoint
    download = f"about {format_bytes(_download_bytes(config, assessment))}"
    if checkpoint.random_weights or source.on_disk:
        download = "none: the weights are " + ("random" if checkpoint.random_weights else "on disk")
    elif source.on_disk is None:
        download += ", unless it is cached"
    elif checkpoint.path.startswith("/"):
        download = "none, but the folder lacks safetensors weights"
    stored = quantization.stored.replace("none", "unquantised")
    if quantization.name != quantization.stored:
        stored += f", converted to quant={quantization.name} on load"
    return [
        ("path", checkpoint.path + (f" at {checkpoint.revision}" if checkpoint.revision else "")),
        ("architecture", checkpoint.config["model_type"]),
        ("stored as", stored),
        ("download", download),
    ]


def _choice_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    plan = assessment.plan
    values = {
        "device": plan.device,
        "dtype": plan.dtype,
        "quant": plan.quantization.name,
        **_parallel_choices(plan.parallel),
        "parallel.all_reduce": plan.parallel.all_reduce,
        "ops": plan.ops.name,
        "attention": plan.attention.name,
        "moe": plan.moe.name,
        "sampler": plan.sampler.name,
        **({"lora": plan.lora.backend.name} if plan.lora else {}),
        "cuda_graphs": str(plan.cuda_graphs).lower(),
        "model.max_len": plan.max_len,
        "cache.page_size": plan.cache.page_size,
        "cache.pool_tokens": assessment.memory.pool_tokens,
        "scheduler.max_batch_tokens": plan.scheduler.max_batch_tokens,
        "scheduler.max_running": plan.scheduler.max_running,
    }
    rows = [
        (key, str(value), plan.reasons[key]) for key, value in values.items() if key in plan.reasons
    ]
    if scheme := plan.quantization.scheme:
        rows.append(("quant.scheme", scheme, ""))
    for _, format in plan.quantization.modules:
        rows.append(("quant.modules", format.name, AS_CONFIGURED))
    if plan.cache.fp8:
        rows.append(("cache.dtype", "fp8", AS_CONFIGURED))
    if drafts := plan.speculation:
        origin = f", from {drafts.checkpoint.path}" if drafts.checkpoint else ""
        rows.append(("speculative", drafts.method, f"up to {drafts.tokens} tokens a step{origin}"))
    return rows


def _parallel_choices(parallel: ParallelPlan) -> dict[str, str]:
    if not parallel.expert_parallel:
        return {"parallel": parallel.mode} if parallel.tp > 1 else {}
    dispatchers = dict.fromkeys((parallel.decode_dispatcher, parallel.prefill_dispatcher))
    return {"parallel": parallel.mode, "parallel.dispatcher": ", ".join(dispatchers)}


def _memory_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    plan, memory = assessment.plan, assessment.memory
    whole = f"of {format_bytes(assessment.hardware.memory_bytes)}, with {plan.parallel.sizes}"
    held = {
        "the tower": plan.images,
        "the draft": plan.speculation and plan.speculation.draft(assessment.layout.architecture),
        "the adapters' slots": plan.lora,
    }
    extras = " and ".join(name for name, part in held.items() if part)
    rows = [
        ("budget", format_bytes(memory.budget_bytes), whole),
        ("weights", format_bytes(memory.weight_bytes), extras and f"with {extras}"),
        ("workspace", format_bytes(memory.workspace_bytes), "an estimate"),
    ]
    return rows if plan.encoder else [*rows, *_image_rows(assessment), *_cache_rows(assessment)]


def _image_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    images, tower = assessment.plan.images, assessment.layout.architecture.tower
    if not (images and tower):
        return []
    weights = sum(assessment.layout.bytes_of(weight, 1) for weight in tower.weights())
    size = format_bytes(weights + images.workspace_bytes + images.held_bytes)
    return [("of both, for images", size, "model.images=false leaves it out")]


def _cache_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    plan, memory = assessment.plan, assessment.memory
    tokens, chunk = memory.pool_tokens, plan.scheduler.max_batch_tokens
    longest = plan.cache.longest(tokens, chunk)
    lengths = sorted(
        {min(length, plan.max_len, longest or length) for length in (2048, plan.max_len)}
    )
    requests = ", or ".join(
        f"{plan.cache.requests_held(tokens, length, chunk):,} of {length:,} tokens"
        for length in lengths
    )
    pool = f"{tokens:,} tokens of {format_bytes(memory.token_bytes)}"
    return [
        ("KV pool", format_bytes(tokens * memory.token_bytes), pool),
        *_group_rows(assessment),
        ("requests that it holds", "", requests),
        *_host_rows(assessment),
    ]


def _group_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    """What a request holds at most in the layers that do not keep every token."""
    plan, rows = assessment.plan, []
    for group in plan.cache.groups:
        blocks = group.most_blocks(plan.max_len, 1, plan.cache.page_size)
        size = format_bytes(blocks * group.pages * assessment.memory.page_bytes)
        if group.kind == "window":
            rows.append((f"window of {group.window:,}", size, "a request, however long"))
        elif group.kind == "state":
            rows.append(("recurrent state", size, "a request, and as much for each snapshot"))
    return rows


def _host_rows(assessment: Assessment) -> list[tuple[str, str, str]]:
    cache = assessment.plan.cache
    tokens = cache.tokens_in(cache.host_pages)
    size = format_bytes(cache.host_pages * assessment.memory.widest_page_bytes)
    return [("host tier", size, f"{tokens:,} tokens, in RAM")] if tokens else []
