"""The share of steady decode in which the GPU runs no graph, by its own clock and with no tracer.

    python benchmarks/idle.py model=qwen3_8b [override ...]

Weights are random. Each graph notes the time as it starts and as it ends. All that lies between
two graphs counts as idle, even the copies of a step's inputs and tokens.
"""

import argparse
from collections.abc import Callable
from unittest.mock import patch

import msgspec
import torch
import triton
import triton.language as tl
from step_profile import SCENES, Load  # it puts the repository on the path

from framework.config.compose import compose
from framework.engine.loop import Engine
from framework.factory.executor import build_executor
from framework.planner.planning import make_plan
from framework.protocol import Abort
from framework.runner.graphs import Graphs
from framework.scheduler.scheduler import Scheduler
from framework.scheduler.step import Executor

STEPS = 128  # two pages of each request
ROOM = tl.constexpr(4096)


@triton.jit
def _note_time(log: tl.tensor) -> None:
    """log[0] counts the times that follow it."""
    now = tl.extra.cuda.globaltimer()
    tl.store(log + 1 + tl.atomic_add(log, 1) % ROOM, now)


class Timed:
    """Stands in for a function as a graph's key, and notes the time around it."""

    def __init__(self, function: Callable, log: torch.Tensor) -> None:
        self.function, self.log = function, log

    def __hash__(self) -> int:
        return hash(self.function)

    def __eq__(self, other: object) -> bool:
        return self.function == other

    def __call__(self, *arguments: object) -> object:
        _note_time[(1,)](self.log, num_warps=1)
        result = self.function(*arguments)
        _note_time[(1,)](self.log, num_warps=1)
        return result


class SerialisingLoad(Load):
    def send(self, event: object) -> None:
        msgspec.msgpack.encode(event)


def measure(runner: Executor, scheduler: Scheduler, name: str, log: torch.Tensor) -> None:
    load = SerialisingLoad(SCENES[name])
    engine = Engine(scheduler, runner, load)

    def run(steps: int) -> None:
        for _ in range(steps):
            engine.turn()

    run(1)
    while scheduler.stats().queued:
        run(1)
    run(8)
    log.zero_()
    run(STEPS)
    count, *noted = log.tolist()
    assert count == 4 * STEPS, "each step replays the model's graph and the sampler's"
    times = torch.tensor(noted[:count]).view(STEPS, 4)
    step = (times[-1, 0] - times[0, 0]) / (STEPS - 1)
    within, between = (times[:, 2] - times[:, 1]).sum(), (times[1:, 0] - times[:-1, 3]).sum()
    idle = within / STEPS + between / (STEPS - 1)
    print(
        f"{SCENES[name].decodes} requests: {step / 1e6:.3f} ms a step, {idle / step:.1%} idle "
        f"({between / (STEPS - 1) / 1e3:.1f} us between steps, {within / STEPS / 1e3:.1f} within)"
    )
    load.commands = [Abort(list(range(load.count + 1)))]
    run(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    overrides = parser.parse_args().overrides
    plan = make_plan(compose(["model.weights=random", "model.max_len=8192", *overrides]))
    log, capture = torch.zeros(1 + ROOM.value, dtype=torch.int64, device="cuda"), Graphs.capture
    _note_time[(1,)](log, num_warps=1)
    with patch.object(Graphs, "capture", lambda self, f, *a: capture(self, Timed(f, log), *a)):
        runner, ready = build_executor(plan)
    for name in ("single", "batch"):
        measure(runner, Scheduler(plan.scheduler, plan.cache, ready.pool_tokens), name, log)


if __name__ == "__main__":
    main()
