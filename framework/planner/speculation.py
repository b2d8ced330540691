"""Whether and how a config drafts tokens, and what drafting is expected to cost."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from framework.architecture import Architecture, BlockDraft, DraftSpec, Projection
from framework.checkpoint import fetch_metadata, read_json, stored_tensors
from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.declarations import declared
from framework.planner.plan import Checkpoint, Plan, Quantization, SpeculationPlan
from framework.planner.weights import Layout, distinct_weights
from framework.spec.wrappers import with_text_config

MOST_STEP_TOKENS = 256  # a larger step is bound by arithmetic, and drafts only slow it
# The tokens whose arithmetic takes as long as reading the weights does.
BREAK_EVEN_TOKENS = {"cuda": 400, "cpu": 16}
PASS_OVERHEAD = 0.02  # of a step: a draft pass is a few dozen small kernels


def find_draft(config: Config, model: Architecture) -> SpeculationPlan | None:
    """The part of the plan that needs files."""
    asked = config.speculative
    key = f"speculative={asked.name}"
    if asked.target is None and asked.path:
        raise ConfigError(
            f"{key} reads no speculative.path; use speculative=eagle, eagle3 or dflash"
        )
    if asked.name == "none":
        return None
    plan = SpeculationPlan(
        method=asked.name, tokens=asked.tokens, adaptive=asked.adaptive, step_tokens=0
    )
    if model.final_connection and (asked.name == "mtp" or asked.target):
        raise ConfigError(
            f"{key} cannot draft from this model's {model.streams} residual streams; "
            "use speculative=ngram"
        )
    if asked.name == "mtp" and model.draft is None:
        raise ConfigError(f"{key}: this model has no prediction layer; use speculative=ngram")
    if asked.target is None:
        return plan
    if asked.path is None:
        raise ConfigError(f"{key} needs speculative.path, the draft's folder or hub id")
    declared("speculative", asked)
    try:
        folder, random = fetch_metadata(asked.path), config.model.weights == "random"
        values = _draft_config(read_json(folder / "config.json"))
        checkpoint = Checkpoint(
            path=asked.path, random_weights=random, family=asked.target, config=values
        )
        embeds = "embed_tokens.weight" in stored_tensors(folder)
        plan = structs.replace(plan, checkpoint=checkpoint, own_embedding=embeds)
        draft = plan.draft(model)
    except ConfigError as error:
        cause = str(error).replace("model.path", "speculative.path")
        raise ConfigError(cause.replace("the model's", f"{key}: the draft's", 1)) from None
    if isinstance(draft, BlockDraft) and asked.tokens >= draft.block_size:
        raise ConfigError(
            f"{key}: the draft's blocks of {draft.block_size} begin with a known token; "
            f"use speculative.tokens={draft.block_size - 1} or fewer"
        )
    return structs.replace(plan, one_pass=isinstance(draft, BlockDraft))


def _draft_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The speculators library nests the layer's keys, as a wrapper nests its decoder's."""
    return with_text_config({"text_config": stored.get("transformer_layer_config")} | stored)


def draft_layout(speculation: SpeculationPlan, layout: Layout) -> Layout:
    """A draft with a checkpoint of its own stays unquantised."""
    if speculation.checkpoint is None:
        return layout
    return replace(layout, quantization=Quantization(), formats={})


def plan_speculation(speculation: SpeculationPlan, plan: Plan, layout: Layout) -> SpeculationPlan:
    key, parallel, limits = f"speculative={speculation.method}", plan.parallel, plan.scheduler
    for branch in (block.branch for block in layout.architecture.blocks):
        if branch.recurrent and not branch.verifies_drafts:
            raise ConfigError(
                f"{key} cannot take drafts back out of the recurrent state of {branch.name}; "
                "use speculative=none"
            )
    if parallel.pp > 1:
        raise ConfigError(f"{key} cannot draft across pipeline stages; use pp=1")
    if speculation.tokens >= plan.cache.page_size:
        raise ConfigError(
            f"speculative.tokens={speculation.tokens} must be less than a page; "
            "use cache.page_size=16"
        )
    room = limits.max_batch_tokens - limits.max_running
    if room < speculation.tokens:
        raise ConfigError(
            f"{key} needs room for its drafts; use "
            f"scheduler.max_batch_tokens={limits.max_running + speculation.tokens} or more"
        )
    step_tokens = min(limits.max_running * speculation.tokens, MOST_STEP_TOKENS, room)
    sizes = [1 << power for power in range((limits.max_running + step_tokens).bit_length() + 1)]
    reads = _bytes_read(layout, sizes, parallel.tp // parallel.layer_ranks)
    costs = [
        read / reads[0] + n / BREAK_EVEN_TOKENS[plan.device]
        for n, read in zip(sizes, reads, strict=True)
    ]
    draft_cost = 0.0
    if draft := speculation.draft(layout.architecture):
        _check_split(draft, parallel.layer_ranks, key)
        draft_read = _draft_bytes_read(draft, draft_layout(speculation, layout))
        draft_cost = draft_read / reads[0] + PASS_OVERHEAD
    return structs.replace(
        speculation, step_tokens=step_tokens, draft_cost=draft_cost, step_costs=tuple(costs)
    )


def draft_bytes(plan: Plan, layout: Layout) -> int:
    """A rank's bytes of draft weights."""
    draft = plan.speculation and plan.speculation.draft(layout.architecture)
    if not (plan.speculation and draft):
        return 0
    layout, parallel = draft_layout(plan.speculation, layout), plan.parallel
    total = sum(layout.bytes_of(weight, parallel.layer_ranks) for weight in draft.weights())
    for moe in draft.moe_layers if parallel.expert_parallel else ():
        for weight in moe.expert(0).weights():
            total += layout.bytes_of(weight, 1) * parallel.expert_slots(moe.experts)
            total -= layout.bytes_of(weight, parallel.layer_ranks) * moe.experts
    return total


def _check_split(draft: DraftSpec, ranks: int, key: str) -> None:
    for weight in draft.weights():
        if isinstance(weight, Projection) and not weight.divides(ranks) and not draft.moe_layers:
            raise ConfigError(f"{key}: tp={ranks} does not divide the draft's {weight.name}")


def _bytes_read(layout: Layout, steps: list[int], peers: int) -> list[float]:
    """The bytes that a step of each size reads, if tokens hit experts uniformly. `peers` ranks
    each run such a step, and share the experts."""
    architecture, reads = replace(layout.architecture, tower=None), [0.0] * len(steps)
    for weight, moe in distinct_weights(architecture):
        if weight == architecture.embedding != architecture.head:
            continue
        size = layout.bytes_of(weight, 1)
        for at, tokens in enumerate(steps):
            reads[at] += size * (moe.experts_hit(tokens * peers) / peers if moe else 1)
    return reads


def _draft_bytes_read(draft: DraftSpec, layout: Layout) -> int:
    weights = [weight for weight in draft.weights() if weight not in (draft.embedding, draft.fuse)]
    total = sum(layout.bytes_of(weight, 1) for weight in weights)
    for moe in draft.moe_layers:
        expert = sum(layout.bytes_of(weight, 1) for weight in moe.expert(0).weights())
        total -= expert * (moe.experts - moe.routing.top_k)
    return total + (0 if draft.head else layout.bytes_of(layout.architecture.head, 1))
