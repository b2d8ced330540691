"""A rank's model and runner, with storage for weights that are not loaded yet."""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from msgspec import structs

from framework.architecture import BlockDraft, Draft
from framework.factory.backends import attention_backend, lora_backend, moe_backend, sampler_backend
from framework.layers.block_draft import BlockDraftLayers
from framework.layers.context import AdapterRoom, Context, ExpertParallelism
from framework.layers.decoder import Decoder
from framework.layers.draft import DraftLayer, DraftNetwork
from framework.layers.streams.decoder import StreamDecoder
from framework.parallel.group import Group
from framework.planner.adapters import adaptable, slot_rank
from framework.planner.plan import PLAIN, Plan, Quantization
from framework.runner.buffers import Buffers
from framework.runner.cache.host_tier import HostTier, PinnedHostTier
from framework.runner.cache.snapshots import Snapshots
from framework.runner.control.handler import ControlHandler
from framework.runner.hooks.adapters import Adapters
from framework.runner.hooks.balance import Balancer
from framework.runner.hooks.base import Hook
from framework.runner.hooks.embeddings import ContentHash, GivenEmbeddings
from framework.runner.hooks.last_block import LastBlock
from framework.runner.hooks.pipeline import PipelineStage
from framework.runner.multimodal.bidirectional import BidirectionalImages
from framework.runner.multimodal.features import ImageFeatures
from framework.runner.multimodal.positions import ImagePositions
from framework.runner.runner import Runner
from framework.runner.sampling.reports import Reporter
from framework.runner.sampling.sampler import Sampler
from framework.runner.speculation.block_drafter import BlockDrafter
from framework.runner.speculation.drafters import NgramDrafter
from framework.runner.speculation.layer_drafter import LayerDrafter
from framework.runner.speculation.states import AcceptedStates

if TYPE_CHECKING:  # one rank does without torch.distributed
    from framework.parallel.world import World


def build_model(plan: Plan, device: torch.device, group: Group, stage: int = 0) -> Decoder:
    """`group` holds the stage's ranks."""
    architecture, parallel = plan.checkpoint.architecture(), plan.parallel
    layers = {moe.name: index for index, moe in enumerate(architecture.moe_layers)}
    expert_parallel = ExpertParallelism(group, parallel, layers, plan.scheduler.max_batch_tokens)
    adapters = None
    if lora := plan.lora:
        names = frozenset(projection.name for projection in adaptable(architecture))
        adapters = AdapterRoom(lora_backend(lora.backend), lora.slots, slot_rank(lora), names)
    context = Context(
        device=device,
        dtype=getattr(torch, plan.dtype),
        ops=pkgutil.resolve_name(plan.ops.target)(),
        moe=moe_backend(plan),
        group=Group() if parallel.mode == "dp_attention" else group,
        expert_parallel=expert_parallel if parallel.expert_parallel else None,
        quantization=plan.quantization,
        formats={
            format.key: pkgutil.resolve_name(format.target)(**format.options)
            for format in (PLAIN, *plan.quantization.formats)
        },
        adapters=adapters,
        draft_rows=plan.max_decodes if plan.speculation else 0,
        attends_in_pytorch=plan.attention.name == "torch",
        cache_scales=plan.cache.scales,
    )
    decoder = StreamDecoder if architecture.final_connection else Decoder
    return decoder(architecture.stage(stage, parallel.pp), context)


def build_draft(plan: Plan, model: Decoder) -> DraftNetwork | None:
    if not (plan.speculation and (spec := plan.speculation.draft(model.architecture))):
        return None
    context = replace(model.context, adapters=None)
    if plan.speculation.checkpoint:
        context = replace(context, quantization=Quantization(), cache_scales={})
    if whole := context.expert_parallel:  # its experts are not counted, and stay where they are
        layers = {moe.name: 0 for moe in spec.moe_layers}
        even = replace(whole, plan=structs.replace(whole.plan, expert_counts=None), layers=layers)
        context = replace(context, expert_parallel=even)
    if isinstance(spec, BlockDraft):
        return BlockDraftLayers(spec, model, context)
    assert isinstance(spec, Draft)
    return DraftLayer(spec, model, context)


def build_runner(
    plan: Plan, device: torch.device, group: Group, padded: bool, world: "World | None" = None
) -> Runner:
    model = build_model(plan, device, group, world.stage if world else 0)
    buffers = Buffers(model, plan, attention_backend(plan), padded)
    top_k = max((moe.routing.top_k for moe in plan.checkpoint.architecture().moe_layers), default=0)
    reporter = Reporter(model, buffers, top_k)
    sampler = Sampler(model, buffers, sampler_backend(plan), reporter)
    hooks = [
        *_cache_hooks(plan, buffers),
        *_feature_hooks(plan, model, buffers, sampler),
        *_parallel_hooks(plan, model, buffers, reporter, world),
    ]
    runner = Runner(model, plan, buffers, sampler, hooks)
    runner.control = ControlHandler(runner, plan, world)
    runner.hash_embeddings = ContentHash(model.architecture.hidden, device)
    return runner


def _cache_hooks(plan: Plan, buffers: Buffers) -> Iterator[Hook]:
    if pages := plan.cache.host_pages:
        tier = PinnedHostTier if buffers.context.device.type == "cuda" else HostTier
        yield tier(buffers, pages)
    if plan.cache.has_state:
        yield Snapshots(buffers)


def _feature_hooks(
    plan: Plan, model: Decoder, buffers: Buffers, sampler: Sampler
) -> Iterator[Hook]:
    if plan.lora:
        yield Adapters(model.context, plan)
    if plan.speculation:
        draft, attention = build_draft(plan, model), attention_backend(plan)
        learned = BlockDrafter if plan.speculation.one_pass else LayerDrafter
        drafter = (
            learned(buffers, plan, draft, attention, sampler.backend)
            if draft
            else NgramDrafter(buffers, plan)
        )
        yield drafter
        if plan.cache.has_state:
            yield AcceptedStates(model, buffers, drafter.verifier)
    yield GivenEmbeddings(buffers)
    if model.tower:
        yield ImageFeatures(model, buffers, plan)
    if (tower := model.architecture.tower) and tower.rope_axes:
        yield ImagePositions(tower, buffers)
    if tower and tower.bidirectional:
        yield BidirectionalImages(buffers)
    # These features read or change the last block's result for every token.
    parallel = plan.parallel
    others = plan.lora or plan.speculation or parallel.pp > 1 or parallel.expert_parallel
    if model.ends_by_rows and not others:
        yield LastBlock(model, buffers)


def _parallel_hooks(
    plan: Plan, model: Decoder, buffers: Buffers, reporter: Reporter, world: "World | None"
) -> Iterator[Hook]:
    if world and (stages := plan.parallel.pp) > 1:
        whole = plan.checkpoint.architecture()
        earlier = sum(len(whole.stage(index, stages).moe_layers) for index in range(world.stage))
        yield PipelineStage(
            buffers, reporter, inlet=world.inlet, outlet=world.outlet, earlier_moe_layers=earlier
        )
    if plan.parallel.expert_parallel:
        yield Balancer(model, buffers, plan.parallel)
