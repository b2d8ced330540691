"""Whether small steps may use our own all-reduce. The ranks decide the rest as they start."""

from msgspec import structs

from framework.config.schema import Config
from framework.errors import ConfigError
from framework.planner.hardware import Hardware
from framework.planner.plan import AS_CONFIGURED, Backend, ParallelPlan

MOST_RANKS = 8  # the kernel holds a row of each in registers
REASONS = {
    "auto": "for small steps, whichever of triton and nccl is faster at start-up",
    "triton": "for small steps, if it passes its check at start-up",
    "nccl": AS_CONFIGURED,
}


def choose_all_reduce(
    config: Config, plan: ParallelPlan, hardware: Hardware, ops: Backend
) -> tuple[ParallelPlan, dict[str, str]]:
    """The plan, and the reason by config key where there is a choice."""
    asked, key = config.parallel.all_reduce, "parallel.all_reduce"
    if plan.layer_ranks == 1:
        return plan, {}
    why = _why_not(config, plan, hardware, ops)
    if why and asked == "triton":
        raise ConfigError(f"{key}=triton {why}; use {key}=auto")
    if not hardware.gpu:
        return plan, {}
    if why and asked == "auto":
        return plan, {key: f"triton {why}"}
    return structs.replace(plan, all_reduce=asked), {key: REASONS[asked]}


def _why_not(config: Config, plan: ParallelPlan, hardware: Hardware, ops: Backend) -> str | None:
    if ops.name != "triton":
        return "needs a GPU that Triton's kernels run on"
    if plan.tp > MOST_RANKS:
        return f"joins at most {MOST_RANKS} ranks, not tp={plan.tp}"
    if hardware.ranks_on_node(plan.ranks) % plan.tp:
        return f"needs each group of tp={plan.tp} ranks on one node"
    if config.deterministic:
        return "rounds differently from NCCL in large steps, which deterministic=true forbids"
    return None
