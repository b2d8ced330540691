"""The program of a rank's process."""

from typing import TYPE_CHECKING

from framework.engine.rank import run_rank
from framework.planner.plan import Plan
from framework.processes import keep_freed_memory
from framework.protocol import Ready
from framework.scheduler.step import Executor

if TYPE_CHECKING:
    from framework.parallel.world import World


def _build(plan: Plan, world: "World | None") -> tuple[Executor, Ready]:
    from framework.factory.executor import build_executor  # torch, once tied to the parent

    built = build_executor(plan, world)
    if plan.device == "cpu":
        keep_freed_memory()
    return built


if __name__ == "__main__":
    run_rank(_build)
