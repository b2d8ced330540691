"""Split a step on the GPU into kernels, with each one's share and its distance from the roofline.

    python benchmarks/step_profile.py [--steps single,batch] model=qwen3_8b [override ...]

Weights are random. Steps run through the real scheduler and runner, with graphs and overlap.
Kernels overlap, so each is charged the time from the end of the one before to its own. Kernels that
make one operation share a line. The experts' prefetch runs beside the others, and is left out.
"""

import argparse
import itertools
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from framework.architecture import LatentAttention, SparseAttention
from framework.config.compose import compose
from framework.engine.loop import Engine
from framework.factory.executor import build_executor
from framework.logs import configure_logging
from framework.planner.planning import make_plan
from framework.protocol import Abort, Sampling, Submit
from framework.scheduler.scheduler import Scheduler
from partita_kernels.attention import sparse
from partita_kernels.attention.interface import StepShape
from partita_kernels.attention.paged import AttentionMetadata
from partita_kernels.check import ROW_KERNELS
from partita_kernels.operands import Matrix

BYTES_A_SECOND, FLOPS_16BIT, FLOPS_8BIT = 3.0e12, 798e12, 1500e12  # an H100
PREFIX_GROUPS = 8


class Scene(NamedTuple):
    decodes: int
    context: int  # mean tokens of a decode, after the shared prefix
    prefix: int = 0
    prompts: tuple[int, ...] = ()  # new in every step
    spread: float = 0.5  # the decodes' lengths are uniform within this share of their mean


class Launch(NamedTuple):
    name: str
    seconds: float
    gap: float  # before it, with nothing running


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
LONG_SCENES = {"long": Scene(8, 128_000, spread=0.0)}  # on request, with model.max_len=131072


class Load:
    """The engine's channel: it keeps a scene's requests coming."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.random, self.count, self.steady = scene, random.Random(0), 0, False
        self.prefixes = [self.tokens(scene.prefix) for _ in range(PREFIX_GROUPS)]
        shares = (1 - scene.spread, 1 + scene.spread)
        lengths = [self.random.uniform(*shares) * scene.context for _ in range(scene.decodes)]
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

    def stop(self) -> None:
        self.steady, self.commands = False, [Abort(list(range(self.count + 1)))]

    def send(self, event: object) -> None:
        pass


def attention_seconds(runner, scene: Scene) -> float:
    """One layer's roofline, with a shared prefix read once."""
    spec = runner.model.architecture.attentions[0]
    latent = isinstance(spec, LatentAttention)
    width = spec.plain_dim + spec.rope_dim + spec.value_dim if latent else 2 * spec.head_dim
    pairs = sum(length * (scene.prefix + length / 2) for length in scene.prompts)
    cached = scene.decodes * scene.context + PREFIX_GROUPS * scene.prefix
    if isinstance(spec, SparseAttention):
        cached = scene.decodes * min(spec.top_k, scene.prefix + scene.context)
        pairs = min(pairs, sum(scene.prompts) * spec.top_k)
    read = cached * sum(plane[0, :, 0].nbytes for plane in runner.pool.planes[spec.name])
    return max(read / BYTES_A_SECOND, 2 * pairs * spec.heads * width / FLOPS_16BIT)


def choice_seconds(runner, scene: Scene) -> float:
    """One indexer's roofline. It scores no key for a token that takes them all."""
    spec, context = runner.model.architecture.attentions[0], scene.prefix + scene.context
    line = runner.pool.planes[spec.indexer.name][0][0, :, 0].nbytes
    read = scene.decodes * context * line * (context > spec.top_k)
    ends = (max(scene.prefix + length, spec.top_k) for length in scene.prompts)
    pairs = sum(end**2 - max(scene.prefix, spec.top_k) ** 2 for end in ends) / 2
    return max(read / BYTES_A_SECOND, 2 * pairs * spec.indexer.query.outputs / FLOPS_16BIT)


def activation_bytes(value: object) -> int:
    """Caches and tables have other shapes or types, and only a few of their rows are touched."""
    if isinstance(value, tuple | list):
        return 0 if isinstance(value, Matrix) else sum(map(activation_bytes, value))
    counted = torch.is_tensor(value) and value.is_floating_point() and value.ndim < 4
    return value.nbytes if counted else 0


def roofline_seconds(name: str, arguments: tuple, result: object) -> float:
    matrices = [value for value in arguments if isinstance(value, Matrix)]
    if not matrices:
        return activation_bytes(result if name == "embed" else (arguments, result)) / BYTES_A_SECOND
    rows, share = arguments[0].tokens, 1.0
    if name == "run_experts":
        chosen = arguments[1][arguments[1] >= 0]
        rows, share = len(chosen), len(chosen.unique()) / len(matrices[0].values)
    operations = 2 * rows * sum(math.prod(matrix.values.shape[-2:]) for matrix in matrices)
    rate = FLOPS_16BIT if matrices[0].encoding == "plain" else FLOPS_8BIT
    return max(share * sum(m.nbytes for m in matrices) / BYTES_A_SECOND, operations / rate)


def kernel_times(run: Callable[[], object]) -> list[Launch]:
    """In the order of their ends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.synchronize()
        run()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    spans = sorted(
        (event.end_ns(), event.start_ns(), event.name())
        for event in events
        if event.device_type().name == "CUDA" and event.name() != "_prefetch"
    )
    lasts = [0, *(end for end, _, _ in spans)]
    return [
        Launch(name, (end - max(start, last)) / 1e9, max(0, start - last) / 1e9)
        for (end, start, name), last in zip(spans, lasts, strict=False)
    ]


def list_operations(runner, scene: Scene, shape: StepShape) -> list[tuple[str, int, float]]:
    """The forward pass's operations: a label, the number of launches, and the roofline."""
    context, operations, inside = runner.model.context, [], []
    owners = [(context.moe, "run_experts"), (context.ops.routing, "route")]
    for operation, module in context.ops.modules.items():
        owners += [(module, name) for name in ROW_KERNELS.get(operation, ())]
    owners += [(AttentionMetadata, "attend"), (AttentionMetadata, "attend_latent")]
    if indexer := context.ops.modules.get("indexer"):
        owners += [(indexer, "choose"), (sparse.AttentionMetadata, "attend_latent")]

    def watched(name: str, function: Callable) -> Callable:
        def call(*arguments: object, **options: object) -> object:
            inside.append(name)
            result = function(*arguments, **options)
            inside.pop()
            if not inside:
                torch.cuda._sleep(1)  # marks the end; the next one ends the roofline's own launches
                if name.startswith("attend"):
                    limit = attention_seconds(runner, scene)
                elif name == "choose":
                    limit = choice_seconds(runner, scene)
                else:
                    limit = roofline_seconds(name, arguments, result)
                torch.cuda._sleep(1)
                sizes = [str(list(m.values.shape)) for m in arguments if isinstance(m, Matrix)]
                operations.append((" ".join([name, *sizes[:1]]), limit))
            return result

        return call

    with ExitStack() as patches:
        for owner, name in owners:
            patches.enter_context(patch.object(owner, name, watched(name, getattr(owner, name))))
        launches = kernel_times(lambda: runner.run_model(shape))
    marks = "".join("|" if "spin_kernel" in each.name else "k" for each in only_kernels(launches))
    counts = map(len, marks.split("|")[::2])
    return [(label, n, limit) for (label, limit), n in zip(operations, counts, strict=False)]


def only_kernels(launches: list[Launch]) -> list[Launch]:
    """A graph may run a copy as a kernel named `memcpy...`, which is left out too."""
    return [launch for launch in launches if not launch.name.lower().startswith("mem")]


def split_step(
    runner, scene: Scene, shape: StepShape, busy: float
) -> list[tuple[str, float, float]]:
    """(label, seconds, roofline) for each kind of operation. The rest is the head's."""
    launches = iter(only_kernels(kernel_times(lambda: runner.graphs.run(runner.run_model, shape))))
    spent, limits = Counter(), Counter()
    for label, count, limit in list_operations(runner, scene, shape):
        own = list(itertools.islice(launches, count))
        names = sorted({each.name.removeprefix("void ").lstrip("_")[:9] for each in own})
        spent[f"{label}: {', '.join(names)}"] += sum(each.seconds for each in own)
        limits[f"{label}: {', '.join(names)}"] += limit
    strays = [each.name for each in launches]
    assert not strays, f"the graph has launches that no operation made: {strays}"
    head = 2 * runner.model.architecture.vocabulary * runner.model.architecture.hidden
    rest = ("the rest: head and sampler", busy - spent.total(), head / BYTES_A_SECOND)
    return [*((label, spent[label], limits[label]) for label in spent), rest]


def steady_steps(runner, plan, pool_tokens: int, name: str) -> tuple[Load, Callable[[int], float]]:
    """A scene under way, and a function that runs so many steps and returns the seconds of one."""
    load = Load((SCENES | LONG_SCENES)[name])
    scheduler = Scheduler(plan.scheduler, plan.cache, pool_tokens)
    engine = Engine(scheduler, runner, load)

    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            engine.turn()
        return (time.perf_counter() - started) / steps

    def without_the_model(function: Callable, *arguments: object) -> object:
        return None if function == runner.run_model else function(*arguments)

    with ExitStack() as stack:
        if name in LONG_SCENES:  # such prompts take minutes, so noise stands in for their keys
            stack.enter_context(patch.object(runner.graphs, "run", without_the_model))
            runner.buffers.outlet.normal_()
            for plane in itertools.chain.from_iterable(runner.pool.planes.values()):
                plane.copy_(torch.randn_like(plane, dtype=torch.bfloat16))
        run(1)
        while scheduler.stats().queued:
            run(1)
        run(1 + load.scene.context // plan.scheduler.max_batch_tokens)  # the last prompt's chunks
    run(2)
    assert scheduler.stats().running == load.scene.decodes, scheduler.stats()
    load.steady = True
    run(2)
    return load, run


def measure(runner, plan, pool_tokens: int, name: str) -> None:
    load, run = steady_steps(runner, plan, pool_tokens, name)
    scene, steps = load.scene, 4 if name == "prefill" else 20
    seconds = run(steps)
    launches = kernel_times(lambda: run(steps))
    busy = sum(launch.seconds for launch in launches) / steps
    gaps = sum(launch.gap for launch in launches[1:]) / steps
    shape = runner.buffers.buckets.pad(
        StepShape(scene.decodes + sum(scene.prompts), bool(scene.prompts))
    )
    lines = split_step(runner, scene, shape, busy)
    load.stop()
    run(3)

    limit = sum(limit for _, _, limit in lines)
    print(
        f"{name}: {seconds * 1e3:.2f} ms a step, {busy * 1e3:.2f} in kernels "
        f"({gaps / (busy + gaps):.1%} idle while traced), "
        f"{limit * 1e3:.2f} at the roofline ({limit / seconds:.0%})"
    )
    print("   share  of roofline")
    for label, spent, limit in lines:
        if spent >= 0.005 * busy:
            print(f"  {spent / busy:6.1%}  {limit / spent:11.0%}  {label}")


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
