"""Building a rank's model and runner from a plan."""

import logging
import time
from typing import TYPE_CHECKING

import torch

from framework.errors import ConfigError
from framework.factory.encoder import build_encoder
from framework.factory.model import build_runner
from framework.files import triton_folder
from framework.parallel.group import Group
from framework.planner.plan import Plan
from framework.processes import waiting
from framework.protocol import Ready
from framework.runner.encoder import EncoderRunner
from framework.runner.hooks.balance import Balancer
from framework.runner.runner import Runner
from framework.runner.startup import warm_up
from framework.runner.startup.kernel_check import check_kernels, has_passed
from framework.weights.loader import load, open_source, with_cache_scales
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


def build_executor(
    plan: Plan, world: "World | None" = None
) -> tuple[Runner | EncoderRunner, Ready]:
    watch, group = _Stopwatch(), world.group if world else Group()
    for note in () if world and world.rank else plan.notes:
        logger.warning("%s", note)
    device = _claim_device(plan)
    if plan.encoder:
        return build_encoder(plan, device, world.rank if world else 0)
    architecture = plan.checkpoint.architecture()
    source = open_source(plan, architecture, device)
    plan = with_cache_scales(plan, architecture, source)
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
        load_weights(runner, source, quiet=bool(world and world.rank))
        runner.pool.allocate(plan.cache.pool_pages(plan.cache.pool_tokens))
        watch.lap("weights")
    if balancer := runner.hook(Balancer):
        balancer.source = source
        balancer.reset()  # of the steps that start-up ran
    pool_tokens = plan.cache.tokens_in(runner.pool.pages)
    weight_bytes = runner.weight_bytes
    logger.info(
        "%s take %.2f GB, and the KV pool of %d tokens %.2f GB (%s)",
        f"Rank {world.rank}: weights" if world else "Weights",
        weight_bytes / 1e9,
        pool_tokens,
        runner.pool.slab.nbytes / 1e9,
        ", ".join(watch.laps),
    )
    max_len = min(plan.max_len, plan.cache.longest(pool_tokens, plan.scheduler.max_batch_tokens))
    return runner, Ready(pool_tokens=pool_tokens, max_len=max_len, weight_bytes=weight_bytes)


def load_weights(runner: Runner, source: Source, quiet: bool) -> None:
    for hook in runner.hooks:  # before the model, which takes longest to be refused
        hook.load_weights()
    load(runner.model.parts, source, runner.device, quiet)


def _claim_device(plan: Plan) -> torch.device:
    if plan.device == "cpu":
        return torch.device("cpu")
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"device=cuda, but torch {torch.__version__} cannot use the GPU: "
            f"{str(error).splitlines()[0]}"
        ) from None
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
    from framework.runner.startup.tuned_tables import tuned_tables  # these import Triton
    from partita_kernels.cache_folder import use_cache_folder
    from partita_kernels.launch import (
        load_kernels,
        precompiling,
        set_batch_invariance,
        why_too_large,
    )

    def least(number: int) -> int:
        with waiting():
            return min(world.everyone.share_numbers(number)[0]) if world else number

    set_batch_invariance(plan.deterministic)
    folder = triton_folder(plan.cache_dir)
    if not use_cache_folder(folder):
        logger.warning("cache_dir %s cannot be written to, so new kernels are not shared", folder)
    free_at_start = torch.cuda.mem_get_info()[0]
    runner = build_runner(plan, device, group, padded=plan.padded_steps, world=world)
    if world and world.stage_ranks:
        from framework.parallel.all_reduce import prove_all_reduce

        group.fused = prove_all_reduce(world.stage_ranks, plan, device)
        watch.lap("all-reduce")
    name, quiet = torch.cuda.get_device_name(device), bool(world and world.rank)

    def fill() -> None:
        torch.cuda.synchronize()
        load_weights(runner, source, quiet)
        torch.cuda.synchronize()
        watch.lap("weights")

    known_to_fit = has_passed(runner, plan)  # then the weights load while the kernels are read
    with tuned_tables(plan.cache_dir, name, quiet), precompiling() as kernels:
        if plan.padded_steps:
            warm_up.precompile(runner)
        watch.lap("precompile")
        if known_to_fit:
            fill()
    if why := why_too_large(kernels):
        raise ConfigError(f"on the {name}, {why}; choose another attention=, moe= or quant=")
    if not known_to_fit:
        watch.lap("compiler")
        fill()
    load_kernels(kernels)
    watch.lap(f"{len(kernels)} kernels")
    check_kernels(runner, plan, least)
    watch.lap("check")
    workspace = warm_up.measure_workspace(runner, plan)
    # A page id must be good on every rank.
    runner.pool.allocate(least(warm_up.affordable_pages(runner, plan, workspace, free_at_start)))
    watch.lap(f"{workspace / 1e9:.2f} GB workspace")
    if plan.cuda_graphs:
        warm_up.capture_graphs(runner, plan)
        watch.lap(f"{len(runner.graphs)} graphs")
    warm_up.prime(runner, plan)
    watch.lap("priming")
    return runner
