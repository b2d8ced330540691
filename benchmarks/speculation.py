"""What drafting costs and gains.

    python benchmarks/speculation.py steps model=qwen3_8b speculative=eagle3 speculative.path=DIR
    python benchmarks/speculation.py edit [override ...]

`steps` times a step at each draft length, with random weights, so that few drafts are accepted.
Its last column lets the length adapt. `edit` times a copy-and-edit prompt on a trained model,
with and without n-gram drafts.
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from msgspec.structs import replace
from step_profile import SCENES, Load

from framework.config.compose import compose
from framework.engine.loop import Engine
from framework.factory.executor import build_executor
from framework.planner.planning import make_plan
from framework.protocol import Abort
from framework.scheduler.building import build_scheduler
from partita import LLM

CODE = """\
def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        amount = order["price"] * order["quantity"]
        total += amount
        if largest is None or amount > largest:
            largest = amount
    return {"total": total, "largest": largest, "count": len(orders)}
"""
EDIT = f"Repeat this function, with `summarize` renamed to `describe`:\n\n```python\n{CODE}```"


def step_ms(runner, plan, scene: str, warm_up: int, steps: int) -> str:
    load, scheduler = Load(SCENES[scene]), build_scheduler(plan, plan.cache.pool_tokens)
    engine = Engine(scheduler, runner, load)
    engine.turn()
    while scheduler.stats().queued:
        engine.turn()
    for count in (warm_up, steps):
        started = time.perf_counter()
        for _ in range(count):
            engine.turn()
    seconds, stats = time.perf_counter() - started, scheduler.stats()
    load.commands = [Abort(list(range(load.count + 1)))]
    while not engine.idle:
        engine.turn()
    accepted = f" ({stats.accepted_tokens} accepted)" if stats.accepted_tokens else ""
    return f"{1e3 * seconds / steps:.2f}{accepted}"


def columns_of(plan, variants: list[tuple], scenes: list[str]) -> list[list[str]]:
    """For each (speculation, warm-up steps, timed steps), the scenes' cells."""
    runner = build_executor(plan)[0]
    return [
        [step_ms(runner, replace(plan, speculation=speculation), scene, *steps) for scene in scenes]
        for speculation, *steps in variants
    ]


def time_steps(overrides: list[str], scenes: list[str]) -> None:
    common = ["model.weights=random", "model.max_len=4096", "cache.pool_tokens=65536", *overrides]
    plain = make_plan(compose([each for each in common if not each.startswith("speculative")]))
    drafting = make_plan(compose(common))
    assert drafting.speculation, "choose a method with speculative="
    lengths = range(1, drafting.speculation.tokens + 1)
    fixed = [(replace(drafting.speculation, tokens=n, adaptive=False), 4, 16) for n in lengths]
    columns = columns_of(plain, [(None, 60, 128)], scenes)
    gc.collect()  # the GPU may not hold the model twice
    torch.cuda.empty_cache()
    columns += columns_of(drafting, [*fixed, (drafting.speculation, 60, 128)], scenes)
    print("ms a step | no speculation |", *(f"{length} |" for length in lengths), "adapted")
    for row in zip(scenes, *columns, strict=True):
        print(*row, sep=" | ")


def time_edit(overrides: list[str]) -> None:
    texts = []
    for method in ("none", "ngram"):
        with LLM(*overrides, f"speculative={method}") as llm:
            seconds = []
            for _ in range(4):
                started = time.perf_counter()
                [reply] = llm.chat(
                    [{"role": "user", "content": EDIT}], temperature=0, max_tokens=90
                )
                seconds.append(time.perf_counter() - started)
        texts.append(reply.text)
        rate = len(reply.token_ids) / statistics.median(seconds[1:])
        print(f"speculative={method}: {rate:.1f} tokens/s over {len(reply.token_ids)} tokens")
    print("The replies are", "equal." if texts[0] == texts[1] else "NOT equal.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["steps", "edit"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", default="single,chat", help="scenes of step_profile.py")
    args = parser.parse_intermixed_args()
    if args.what == "steps":
        time_steps(args.overrides, args.steps.split(","))
    else:
        time_edit(args.overrides)


if __name__ == "__main__":
    main()
