"""Building a rank's model and runner from a plan."""

import logging
import pkgutil
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from framework.errors import ConfigError
from framework.layers.context import Context, WholeExperts
from framework.layers.decoder import Decoder
from framework.parallel.group import Group
from framework.planner.plan import Plan
from framework.protocol import Ready
from framework.runner import warm_up
from framework.runner.kernel_check import check_kernels
from framework.runner.runner import Runner
from framework.runner.stage import Stage
from framework.weights.loader import load, open_source
from framework.weights.source import Source

if TYPE_CHECKING:  # one rank does without torch.distributed
    from framework.parallel.world import World

logger = logging.getLogger(__name__)


class _Stopwatch:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self.laps: list[str] = []

    def lap(self, name: str) -> None:
        now = time.monotonic()
        self.laps.append(f"{name} {now - self._last:.1f} s")
        self._last = now


def build_model(plan: Plan, device: torch.device, group: Group, stage: int = 0) -> Decoder:
    """With storage for its weights, which are not loaded yet. `group` holds the stage's ranks."""
    architecture, parallel = plan.checkpoint.architecture(), plan.parallel
    layers = {mixture.name: index for index, mixture in enumerate(architecture.mixtures)}
    whole_experts = WholeExperts(group, parallel, layers, plan.scheduler.max_batch_tokens)
    context = Context(
        device=device,
        dtype=getattr(torch, plan.dtype),
        ops=pkgutil.resolve_name(plan.ops.target)(),
        moe=pkgutil.resolve_name(plan.moe.target),
        group=Group() if parallel.mode == "dp_attention" else group,
        whole_experts=whole_experts if parallel.whole_experts else None,
        quantization=plan.quantization,
        quantized=pkgutil.resolve_name(plan.quantization.target)(),
    )
    return Decoder(architecture.stage(stage, parallel.pp), context)


def build_runner(
    plan: Plan, device: torch.device, group: Group, padded: bool, world: "World | None" = None
) -> Runner:
    attention, sampler = (pkgutil.resolve_name(b.target) for b in (plan.attention, plan.sampler))
    if world is None:
        return Runner(build_model(plan, device, group), plan, attention, sampler, padded)
    stage, stages, whole = None, plan.parallel.pp, plan.checkpoint.architecture()
    if stages > 1:
        earlier = sum(len(whole.stage(index, stages).mixtures) for index in range(world.stage))
        stage = Stage(world.inlet, world.outlet, earlier)
    model = build_model(plan, device, group, world.stage)
    return Runner(model, plan, attention, sampler, padded, world.rank, stage)


def build_executor(plan: Plan, world: "World | None" = None) -> tuple[Runner, Ready]:
    watch, group = _Stopwatch(), world.group if world else Group()
    device = _claim_device(plan)
    source = open_source(plan, plan.checkpoint.architecture(), device)
    watch.lap("checkpoint")
    if device.type == "cuda":
        try:
            runner = _start_on_gpu(plan, device, group, source, watch, world)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"the GPU ran out of memory while starting ({str(error).split('. ')[1]}); stop "
                "other programs on it, or lower memory_fraction or scheduler.max_batch_tokens"
            ) from None
    else:
        assert plan.cache.pool_tokens is not None
        runner = build_runner(plan, device, group, padded=False, world=world)
        load(runner.model.parts, source, device, quiet=bool(world and world.rank))
        runner.allocate_cache(plan.cache.pool_tokens // plan.cache.page_size)
        watch.lap("weights")
    if runner.balancer:
        runner.balancer.source = source
        runner.balancer.reset()  # of the steps that start-up ran
    pool_tokens = (runner.cache.shape[2] - 1) * plan.cache.page_size
    weight_bytes = runner.model.nbytes
    logger.info(
        "%s take %.2f GB, and the KV pool of %d tokens %.2f GB (%s)",
        f"Rank {world.rank}: weights" if world else "Weights",
        *(weight_bytes / 1e9, pool_tokens, runner.cache.nbytes / 1e9, ", ".join(watch.laps)),
    )
    max_len = min(plan.max_len, pool_tokens)
    return runner, Ready(pool_tokens=pool_tokens, max_len=max_len, weight_bytes=weight_bytes)


def _claim_device(plan: Plan) -> torch.device:
    if plan.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("device=cuda, but torch cannot use a GPU here; use device=cpu")
    torch.set_num_threads(1)  # the host only copies small things, and spinning threads steal cores
    device = torch.device("cuda", torch.cuda.current_device())
    # Graphs cannot be captured on the default stream, and cuBLAS keeps a workspace for each one.
    torch.cuda.set_stream(torch.cuda.Stream(device))
    return device


def _start_on_gpu(
    plan: Plan,
    device: torch.device,
    group: Group,
    source: Source,
    watch: _Stopwatch,
    world: "World | None",
) -> Runner:
    from kernels.launch import load_kernels, rehearsal, use_cache_folder  # these import Triton

    def least(number: int) -> int:
        return min(world.everyone.share_numbers(number)[0]) if world else number

    folder = Path(plan.cache_dir, "triton")
    if not use_cache_folder(folder):
        logger.warning("cache_dir %s cannot be written to, so new kernels are not kept", folder)
    free_at_start = torch.cuda.mem_get_info()[0]
    capturable = plan.attention.name != "torch" and plan.moe.name != "torch"
    runner = build_runner(plan, device, group, padded=capturable, world=world)
    with rehearsal() as kernels:
        if capturable:
            warm_up.rehearse(runner)
        watch.lap("rehearsal")
        torch.cuda.synchronize()
        load(runner.model.parts, source, device, quiet=bool(world and world.rank))
        torch.cuda.synchronize()
        watch.lap("weights")
    load_kernels(kernels)
    watch.lap(f"{len(kernels)} kernels")
    check_kernels(runner, plan, least)
    watch.lap("check")
    workspace = warm_up.measure_workspace(runner, plan)
    # A page id must be good on every rank.
    runner.allocate_cache(least(warm_up.affordable_pages(runner, plan, workspace, free_at_start)))
    watch.lap(f"{workspace / 1e9:.2f} GB workspace")
    if plan.cuda_graphs:
        warm_up.capture_graphs(runner)
        watch.lap(f"{len(runner.graphs)} graphs")
    return runner
