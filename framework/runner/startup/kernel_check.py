"""The first start's check of each chosen kernel against its reference."""

import hashlib
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import partita_kernels
from framework.errors import PartitaError
from framework.files import tuned_folder
from framework.layers.moe.experts import Experts
from framework.layers.storage import leaves
from framework.planner.plan import Plan
from framework.runner.hooks.adapters import Adapters
from framework.runner.runner import Runner
from framework.runner.startup.check_steps import CheckSteps
from partita_kernels.attention.interface import StepShape
from partita_kernels.check import KernelChecker

SHORTEST = 4  # the context that the steps need
LIBRARIES = ("torch", "triton", "flashinfer")


def has_passed(runner: Runner, plan: Plan) -> bool:
    """Whether an earlier start has run these very kernels, and found them sound."""
    return _record(_setting(runner, plan), plan).exists()


def check_kernels(runner: Runner, plan: Plan, least: Callable[[int], int] = int) -> None:
    """Call on every rank once weights are loaded, and before the KV pool is allocated.

    `least` gives the least of all ranks' numbers: a step takes every rank, or none.
    """
    setting = _setting(runner, plan)
    record = _record(setting, plan)
    if least(int(record.exists() or plan.max_len < SHORTEST)):
        return
    checker = compare_kernels(runner, plan, least)
    if wrong := checker.mismatches:
        details = "; ".join(
            f"{name} by {error:.2g}, where {allowed} is allowed"
            for name, (error, allowed) in wrong.items()
        )
        raise PartitaError(
            f"kernels disagree with their references on the {setting['device']}: {details}. "
            f"Choose another attention=, moe= or sampler=, or other versions than "
            f"{setting['libraries']}; deleting {plan.cache_dir} recompiles them"
        )
    with suppress(OSError):  # a read-only cache_dir only makes the next start check again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(setting | {"errors": checker.errors}, indent=1))


def compare_kernels(runner: Runner, plan: Plan, least: Callable[[int], int] = int) -> KernelChecker:
    """Run steps of several sizes through the loaded model, beside the references."""
    steps, needed = CheckSteps(plan, runner.model.architecture.vocabulary), _covering(runner, plan)
    shapes = [s for s in reversed(runner.buffers.buckets.shapes()) if not least(s not in needed)]
    runner.pool.allocate(steps.pages(shapes))
    runner.pool.slab.zero_()
    adapters = runner.hook(Adapters)
    # cuDNN's attention would spend a second on planning for each shape.
    with (
        KernelChecker() as checker,
        sdpa_kernel(SDPBackend.MATH),
        adapters.random_adapter() if adapters else nullcontext(0) as adapter,
    ):
        _watch(checker, runner)
        for step, compared in steps(shapes, adapter):
            checker.live = sum(step.counts) * compared
            runner.forward(step)
            runner.sample({}).wait()
    runner.pool.allocate(0)
    return checker


def _watch(checker: KernelChecker, runner: Runner) -> None:
    context = runner.model.context
    for operation, module in context.ops.modules.items():
        checker.watch_operation(operation, module)
    for backend in {leaf.backend for leaf in leaves(runner.model) if isinstance(leaf, Experts)}:
        checker.watch_experts(backend)
    for (shape, _), attention in runner.buffers.metadata.attention.items():
        checker.watch_attention(attention, shape)
    checker.watch_sampler(runner.sampler.backend)
    if context.adapters:
        checker.watch_lora(context.adapters.backend)


def _covering(runner: Runner, plan: Plan) -> set[StepShape]:
    """The smallest steps that, between them, launch every family of kernel variants."""
    buckets, blocks = runner.buffers.buckets, runner.model.distinct_blocks()
    # Each kind of step, and one in which decodes are many enough to share a prefix in every way.
    sizes = ((1, False), (min(16, buckets.decodes[-1]), False), (min(64, buckets.mixed[-1]), True))
    chosen = {min(s for s in buckets.shapes() if s.tokens >= n and s.mixed == m) for n, m in sizes}
    if not plan.padded_steps:  # such steps cannot run dry
        return chosen
    from partita_kernels.launch import survey  # it imports Triton

    seen: set[Any] = set()
    for shape in reversed(buckets.shapes()):
        with survey() as families:
            runner.run_model(shape, blocks)
        if not families <= seen:
            seen |= families
            chosen.add(shape)
    return chosen


def _record(setting: dict[str, Any], plan: Plan) -> Path:
    digest = hashlib.sha256(msgspec.json.encode(setting, order="sorted")).hexdigest()
    return Path(plan.cache_dir, "checks", f"{digest[:24]}.json")


def _setting(runner: Runner, plan: Plan) -> dict[str, Any]:
    """All that decides which code runs."""
    on_gpu = runner.device.type == "cuda"
    package, tuned = Path(partita_kernels.__file__).parent, tuned_folder(plan.cache_dir)
    sources = sorted((*package.rglob("*.py"), *package.rglob("*.json"), *tuned.rglob("*.json")))
    loaded = (sys.modules[name] for name in LIBRARIES if name in sys.modules)
    choices = (plan.ops, plan.attention, plan.moe, plan.sampler, *plan.quantization.formats)
    return {
        "device": torch.cuda.get_device_name(runner.device) if on_gpu else "CPU",
        "libraries": ", ".join(f"{module.__name__} {module.__version__}" for module in loaded),
        "kernels": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        "choices": [choice.key for choice in choices],
        "model": plan.checkpoint.config,
        "dtype": plan.dtype,
        "steps": [plan.max_decodes, plan.scheduler.max_batch_tokens, plan.deterministic],
        "lora": plan.lora and [plan.lora.backend.target, plan.lora.slots, plan.lora.max_rank],
        "speculative": plan.speculation and plan.speculation.method,
        "cache": [plan.cache.page_size, plan.cache.fp8, bool(plan.cache.scales)],
        "parallel": [plan.parallel.mode, plan.parallel.sizes],
    }
