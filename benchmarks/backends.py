"""Time one layer on each MoE, attention and sampler backend, against the GPU's roofline.

    python benchmarks/backends.py [--groups moe] [--backends triton] [--tokens 1 32] [--case 0]

A figure is the median of the repeats, each after the L2 cache was flushed, as a CUDA graph where
the backend allows one. Experts are hit uniformly. For attention, up to 256 tokens are decodes
over 2,048 cached tokens each, and more are fresh prompts of 2,048.
"""

import argparse
import pkgutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from framework.architecture import LatentAttention
from framework.config.compose import compose
from framework.config.schema import Gpu
from framework.errors import ConfigError
from framework.planner.assessment import assess
from framework.planner.hardware import find_hardware
from framework.planner.plan import Plan
from framework.planner.source import find_source
from partita_kernels.activation_quant.reference import quantize
from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape
from partita_kernels.sampling.reference import Draws

CONTEXT, MOST_DECODES, BF16 = 2048, 256, torch.bfloat16
CASES: dict[str, list[tuple[str, ...]]] = {
    "moe": [
        ("model=deepseek_lite", "quant=none"),
        ("model=qwen3_30b_a3b", "quant=none"),
        ("model=qwen3_30b_a3b", "quant=fp8_block"),
    ],
    "attention": [("model=qwen3_8b",), ("model=deepseek_lite",)],
    "sampler": [("model=qwen3_8b",)],
}


class Job(NamedTuple):
    run: Callable[[], Any]
    capturable: bool
    bytes_read: float
    operations: float
    eight_bits: bool = False

    def limit_us(self, gpu: Gpu) -> float:
        rate = gpu.teraflops_8bit if self.eight_bits else gpu.teraflops_16bit
        if not (rate and gpu.terabytes_per_second):
            return float("nan")  # a GPU that conf/hardware does not describe
        return max(self.bytes_read / gpu.terabytes_per_second, self.operations / rate) / 1e6


def moe_job(plan: Plan, tokens: int) -> Job:
    spec = plan.checkpoint.architecture().moe_layers[0]
    module = pkgutil.resolve_name(plan.moe.target)
    format = pkgutil.resolve_name(plan.quantization.target)(**plan.quantization.options)
    place = (BF16, torch.device("cuda"))
    gate_up = format.allocate((spec.experts,), [range(spec.width)] * 2, spec.hidden, *place)
    down = format.allocate((spec.experts,), [range(spec.hidden)], spec.width, *place)
    for matrix in (gate_up, down):
        matrix.values.copy_(torch.randn(matrix.values.shape, dtype=BF16) * spec.hidden**-0.5)
        if matrix.scales is not None:
            matrix.scales.fill_(1)
    weights, ids = torch.rand(tokens, spec.experts).topk(spec.routing.top_k)
    x = quantize(torch.randn(tokens, spec.hidden, dtype=BF16), gate_up.encoding)
    arguments = (x, ids.int(), weights, gate_up, down, spec.activation)
    read = (gate_up.nbytes + down.nbytes) * len(ids.unique()) / spec.experts
    operations = 6 * ids.numel() * spec.hidden * spec.width

    def run() -> Any:
        return module.run_experts(*arguments)

    return Job(run, plan.moe.name != "torch", read, operations, gate_up.encoding != "plain")


def attention_job(plan: Plan, tokens: int) -> Job:
    spec, page = plan.checkpoint.architecture().attentions[0], plan.cache.page_size
    each = 1 if tokens <= MOST_DECODES else min(tokens, CONTEXT)
    rows, shape = np.arange(tokens // each), StepShape(tokens, each > 1)
    starts, counts = np.full(len(rows), CONTEXT - each), np.full(len(rows), each)
    sequences = Sequences(rows, starts, counts, rows * each, 0 if shape.mixed else len(rows))
    table = torch.randperm(len(rows) * CONTEXT // page).view(len(rows), -1).int()
    positions = torch.arange(CONTEXT - each, CONTEXT).repeat(len(rows)).int()

    def random(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, dtype=BF16)

    softmax = SoftmaxParams(spec.scale)
    arguments: tuple[Any, ...]
    if isinstance(spec, LatentAttention):
        kv_heads, dim, width = 1, spec.latent_dim, spec.latent_dim + spec.rope_dim
        cache = random(table.numel(), 1, page, width)
        queries = (random(tokens, spec.heads, size) for size in (spec.plain_dim, spec.rope_dim))
        up = random(spec.heads, spec.plain_dim + spec.value_dim, dim) * dim**-0.5
        name, arguments = "attend_latent", (*queries, random(tokens, width), cache, up, softmax)
        depth = spec.plain_dim + spec.rope_dim + spec.value_dim if shape.mixed else width + dim
        read, projecting = cache.nbytes + up.nbytes, 2 * tokens * up.numel()
    else:
        kv_heads, dim = spec.kv_heads, spec.head_dim
        cache = random(2, table.numel(), kv_heads, page, dim)
        name, arguments = "attend", (random(tokens, spec.heads, dim), *cache, softmax, "plain")
        depth, read, projecting = 2 * dim, cache.nbytes, 0
    sizes = {"heads": spec.heads, "kv_heads": kv_heads, "head_dim": dim, "page_size": page}
    attention_shape = AttentionShape(
        **sizes, latent=name != "attend", max_sequences=MOST_DECODES, dtype=BF16
    )
    backend = pkgutil.resolve_name(plan.attention.target).Backend(attention_shape)
    metadata = np.zeros(backend.words(shape), np.int32)
    backend.plan(shape, sequences, metadata)
    attend = getattr(backend.bind(shape, torch.tensor(metadata), positions, table), name)
    operations = 2 * spec.heads * depth * int((positions + 1).sum()) + projecting

    def run() -> Any:
        return attend(*arguments)

    return Job(run, backend.captures(shape), read, operations)


def sampler_job(plan: Plan, tokens: int) -> Job:
    module, rows = pkgutil.resolve_name(plan.sampler.target), min(tokens, MOST_DECODES)
    logits = 3 * torch.randn(rows, plan.checkpoint.architecture().vocabulary)
    settings = torch.tensor([0.7, 20, 0.8, 0]).repeat(rows, 1)
    draws = Draws(settings, torch.randint(1 << 30, (rows, 3), dtype=torch.int32))

    def run() -> Any:
        return module.draw(logits, draws, module.find_cutoffs(logits, draws))

    return Job(run, True, logits.nbytes, 0)


JOBS = {"moe": moe_job, "attention": attention_job, "sampler": sampler_job}


def median_us(job: Job, repeats: int) -> float:
    run, flush, times = job.run, torch.zeros(1 << 27), []
    run()
    if job.capturable:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            job.run()
        run = graph.replay
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()  # reading leaves no dirty lines, and lets the host get ahead
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def report(group: str, case: tuple[str, ...], options: argparse.Namespace) -> None:
    sizes = [n for n in options.tokens if group != "sampler" or n <= MOST_DECODES]
    print(f"\n| {' '.join(case)} | {' | '.join(map(str, sizes))} |\n|{' --- |' * (len(sizes) + 1)}")
    limits: list[float] = []
    for name in options.backends or sorted(set(getattr(compose([]).catalog, group)) - {"auto"}):
        try:
            config = compose([*case, f"{group}={name}", "model.weights=random", "device=cuda"])
            hardware = find_hardware(config)
            plan = assess(config, find_source(config, trust_preset=True), hardware).plan
        except ConfigError as refusal:
            print(f"| `{group}={name}` | {refusal} |")
            continue
        assert hardware.gpu
        cells, limits = [], []
        for tokens in sizes:
            torch.manual_seed(0)
            with torch.device("cuda"):
                job = JOBS[group](plan, tokens)
                time = median_us(job, options.repeats)
            limits.append(job.limit_us(hardware.gpu))
            cells.append(f"{time:,.0f} ({limits[-1] / time:.0%})")
        print(f"| `{group}={name}` | {' | '.join(cells)} |", flush=True)
    print(f"| roofline | {' | '.join(f'{limit:,.1f}' for limit in limits)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 256, 8192])
    parser.add_argument("--case", type=int, help="only this one of a group's models")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if any(n > CONTEXT and n % CONTEXT for n in options.tokens):
        parser.error(f"--tokens above {CONTEXT} must be multiples of it")
    print(f"{torch.cuda.get_device_name()}: microseconds, and the share of the roofline")
    for group in options.groups:
        for index, case in enumerate(CASES[group]):
            if options.case in (None, index):
                report(group, case, options)


if __name__ == "__main__":
    main()
