"""Split a step on the GPU into kernels, with each one's share and the distance from the roofline.

    python benchmarks/step_profile.py [--steps single,batch] model=qwen3_8b [override ...]

Weights are random. Steps run through the real scheduler and runner, with graphs and overlap.
Kernels overlap, so each is charged the time from the end of the one before to its own.
"""

import argparse
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from framework.architecture import LatentAttention
from framework.config.compose import compose
from framework.engine.loop import Engine
from framework.factory.executor import build_executor
from framework.logs import configure_logging
from framework.planner.planning import make_plan
from framework.protocol import Abort, Sampling, Submit
from framework.scheduler.scheduler import Scheduler

BYTES_A_SECOND, FLOPS_16BIT, FLOPS_8BIT = 3.0e12, 798e12, 1500e12  # an H100
PREFIX_GROUPS = 8


class Scene(NamedTuple):
    decodes: int
    context: int  # mean tokens of a decode, after the shared prefix
    prefix: int = 0
    prompts: tuple[int, ...] = ()  # new in every step


SCENES = {
    "single": Scene(1, 256),
    "chat": Scene(32, 1150),
    "batch": Scene(256, 380),
    "batch+": Scene(250, 380, prompts=(256,)),
    "chat+": Scene(31, 1150, prompts=(1024,)),
    "prefill": Scene(0, 0, prompts=(4096, 4096)),
    "prefix": Scene(64, 190, prefix=3072),
    "prefix+": Scene(63, 190, prefix=3072, prompts=(128,)),
}


class Load:
    """The engine's channel: it keeps a scene's requests coming."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.random, self.count, self.steady = scene, random.Random(0), 0, False
        self.prefixes = [self.tokens(scene.prefix) for _ in range(PREFIX_GROUPS)]
        lengths = [self.random.uniform(0.5, 1.5) * scene.context for _ in range(scene.decodes)]
        self.commands: list = [self.request(int(length), 1000) for length in lengths]
        self.later = [[self.request(length, 1) for length in scene.prompts] for _ in range(100)]

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(300, 32000), k=count)

    def request(self, length: int, output: int) -> Submit:
        self.count += 1
        prompt = self.prefixes[self.count % PREFIX_GROUPS] + self.tokens(length)
        return Submit(
            id=self.count, prompt=prompt, max_tokens=output, sampling=Sampling(seed=self.count)
        )

    def receive(self, timeout: float) -> list:
        commands, self.commands = self.commands, []
        return self.later.pop() if self.steady else commands

    def send(self, event: object) -> None:
        pass


def roofline_seconds(runner, scene: Scene) -> float:
    """Experts are hit uniformly, and a shared prefix is read once."""
    model = runner.model
    architecture, tokens = model.architecture, scene.decodes + sum(scene.prompts)
    eight_bits = model.context.quantization.name != "none"
    head = architecture.vocabulary * architecture.hidden
    read, used = 2.0 * head, 0.0
    for block, layer in zip(architecture.blocks, model.branches, strict=True):
        share = getattr(block.branch, "routing", None)
        share = share.top_k / block.branch.experts if share else 1
        read += layer.nbytes * (1 - (1 - share) ** tokens)
        used += layer.nbytes * share / (1 if eight_bits else 2)
    cached = scene.decodes * scene.context + PREFIX_GROUPS * scene.prefix
    read += cached * runner.cache[:, :, 0, :, 0].nbytes
    first = architecture.attentions[0]
    latent = isinstance(first, LatentAttention)
    width = first.plain_dim + first.rope_dim + first.value_dim if latent else 2 * first.head_dim
    pairs = sum(length * (scene.prefix + length / 2) for length in scene.prompts)
    plain = 2 * (pairs * first.heads * width * len(architecture.attentions) + head * scene.decodes)
    arithmetic = (
        2 * used * tokens / (FLOPS_8BIT if eight_bits else FLOPS_16BIT) + plain / FLOPS_16BIT
    )
    return max(read / BYTES_A_SECOND, arithmetic)


def kernel_times(profile: torch.profiler.profile) -> Counter:
    """Microseconds by kernel, in the order of a layer; a name includes the kernel before."""
    events = profile.profiler.kineto_results.events()
    spans = sorted(
        (e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
    )
    times, last, before = Counter(), spans[0][1], ""
    for end, start, name in spans:
        name = name.removeprefix("void ").replace("at::native::", "").lstrip("_")[:14]
        times[f"{before}>{name}"] += (end - max(start, last)) / 1e3
        last, before = end, name[:5]
    return times


def measure(runner, plan, pool_tokens: int, name: str) -> None:
    scene = SCENES[name]
    load, scheduler = Load(scene), Scheduler(plan.scheduler, plan.cache, pool_tokens)
    engine = Engine(scheduler, runner, load)

    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            engine.turn()
        return (time.perf_counter() - started) / steps

    run(1)
    while scheduler.stats().queued:
        run(1)
    run(2)
    load.steady = True
    steps = 4 if name == "prefill" else 20
    run(2)
    seconds = run(steps)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.synchronize()
        run(3)
        torch.cuda.synchronize()
    load.steady, load.commands = False, [Abort(list(range(load.count + 1)))]
    run(3)

    times = kernel_times(profile)
    busy, limit = sum(times.values()) / 3e6, roofline_seconds(runner, scene)
    print(
        f"{name}: {seconds * 1e3:.2f} ms a step, {busy * 1e3:.2f} in kernels "
        f"({1 - busy / seconds:.1%} idle), "
        f"{limit * 1e3:.2f} at the roofline ({limit / seconds:.0%})"
    )
    shares = [(kernel, spent / 3e6 / busy) for kernel, spent in times.items()]
    print("   ", ", ".join(f"{kernel} {share:.1%}" for kernel, share in shares if share >= 0.005))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", default=",".join(SCENES))
    args = parser.parse_intermixed_args()
    configure_logging()
    plan = make_plan(compose(["model.weights=random", "model.max_len=8192", *args.overrides]))
    runner, ready = build_executor(plan)
    for name in args.steps.split(","):
        measure(runner, plan, ready.pool_tokens, name)


if __name__ == "__main__":
    main()
