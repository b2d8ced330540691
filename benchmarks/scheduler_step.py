"""The host's cost of a step, with a device that takes no time.

    python -m benchmarks.scheduler_step

A step is scheduling, retiring and encoding its outputs. Requests keep arriving and ending, and
the prefix cache is full, so the mean includes admission, eviction and release.
"""

import gc
import itertools
import random
import statistics
import time

import msgspec

from framework.engine.loop import Engine
from framework.planner.plan import CachePlan, SchedulerPlan
from framework.protocol import Command, Event, Progress, Submit
from framework.scheduler.scheduler import Scheduler
from framework.scheduler.step import Step, StepResult

PAGE_SIZE = 64
BATCH_TOKENS = 8192
PROMPT_TOKENS = 512
OUTPUT_TOKENS = (128, 384)
LONG_PROMPT_TOKENS = 64_000
VOCABULARY = range(150_000)
USUAL_PAGES = 10_000
WARM_UP_STEPS, TIMED_STEPS = 500, 2000
REPEATS = 5  # the quickest is reported: a shared machine only ever adds time


class InstantDevice:
    """An `Executor`, and its own `PendingResult`. Its work is counted apart."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._results: list[StepResult] = []

    def forward(self, step: Step) -> None:
        start = time.thread_time()
        self._results.append(StepResult([[7] if draws else [] for draws in step.samples]))
        self.seconds += time.thread_time() - start

    def sample(self, masks: dict[int, bytes]) -> "InstantDevice":
        return self

    def wait(self) -> StepResult:
        return self._results.pop(0)


class Bench:
    """An engine, and the channel to it."""

    def __init__(self, running: int, pages: int) -> None:
        self.random = random.Random(0)
        self._ids = itertools.count()
        self._commands: list[Command] = []
        self._last: Event | None = None
        self._encode = msgspec.msgpack.Encoder().encode
        self._device = InstantDevice()
        scheduler = Scheduler(
            SchedulerPlan(max_batch_tokens=BATCH_TOKENS, max_running=running, watchdog_seconds=60),
            CachePlan(reuse_prefixes=True, page_size=PAGE_SIZE, pool_tokens=None),
            pages * PAGE_SIZE,
        )
        self._engine = Engine(scheduler, self._device, self)  # type: ignore[arg-type]
        gc.collect()
        gc.freeze()  # as a rank does
        while scheduler.pool.cached < pages:
            self.submit(self.prompt(PROMPT_TOKENS), 0)
            self.run()

    def receive(self, timeout: float) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def send(self, event: Event) -> None:
        self._encode(event)
        self._last = event

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(VOCABULARY, k=length)

    def submit(self, prompt: list[int], max_tokens: int) -> None:
        self._commands.append(Submit(id=next(self._ids), prompt=prompt, max_tokens=max_tokens))

    def turn(self) -> float:
        """Seconds of this thread's CPU time, so that other programs disturb it less."""
        self._device.seconds, self._last = 0.0, None
        start = time.thread_time()
        self._engine.turn()
        return time.thread_time() - start - self._device.seconds

    def run(self) -> list[float]:
        turns = [self.turn()]
        while not self._engine.idle:
            turns.append(self.turn())
        return turns

    def just_finished(self) -> int:
        outputs = self._last.outputs if isinstance(self._last, Progress) else []
        return sum(output.finish is not None for output in outputs)


def steady_state(running: int, queued: int, pages: int) -> list[float]:
    bench, turns = Bench(running, pages), []
    arrivals = running + queued
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for _ in range(arrivals):
            bench.submit(bench.prompt(PROMPT_TOKENS), bench.random.randint(*OUTPUT_TOKENS))
        turns.append(bench.turn())
        arrivals = bench.just_finished()
    return turns[WARM_UP_STEPS:]


def main() -> None:
    print("| Running | Queued | Pages | Median step, µs | Mean, µs | p99, µs |")
    print("|---|---|---|---|---|---|")
    for running, queued, pages in [
        (1, 0, USUAL_PAGES),
        (32, 0, USUAL_PAGES),
        (256, 256, USUAL_PAGES),
        (256, 2560, 10 * USUAL_PAGES),
    ]:
        quickest = min((steady_state(running, queued, pages) for _ in range(REPEATS)), key=sum)
        turns = [seconds * 1e6 for seconds in quickest]
        p99 = statistics.quantiles(turns, n=100)[-1]
        figures = [running, queued, pages, statistics.median(turns), statistics.mean(turns), p99]
        print("|", " | ".join(f"{figure:,.0f}" for figure in figures), "|")

    bench = Bench(1, USUAL_PAGES)
    prompt = bench.prompt(LONG_PROMPT_TOKENS)
    print()
    for state in "uncached", "cached":
        bench.submit(prompt, 1)
        turns = bench.run()
        print(
            f"A {LONG_PROMPT_TOKENS:,}-token prompt, {state}: {sum(turns) * 1e3:.1f} ms in all, "
            f"{max(turns) * 1e3:.1f} ms in the longest of {len(turns)} turns"
        )


if __name__ == "__main__":
    main()
