"""What one rank's memory holds: weights, workspace, and the KV pool in what is left."""

from dataclasses import dataclass

from framework.architecture import Architecture, LayerSpec, Shard
from framework.arithmetic import cdiv, round_up
from framework.planner.adapters import slot_values
from framework.planner.cache_layout import lay_out
from framework.planner.hardware import GIB, Hardware
from framework.planner.plan import ParallelPlan, Plan
from framework.planner.speculation import draft_bytes
from framework.planner.weights import Layout
from framework.spec.tensors import DTYPE_BYTES

CPU_POOL_SHARE = 1 / 16  # of RAM: the CPU path shares its machine with other work
LEAST_USEFUL_POOL = 2048  # tokens
CUDA_CONTEXT_BYTES = GIB * 3 // 4  # with the loaded kernels and cuBLAS


@dataclass(frozen=True, kw_only=True)
class Memory:
    budget_bytes: int
    weight_bytes: int
    workspace_bytes: int
    token_bytes: int = 0  # of the pool, in every group together
    page_bytes: int = 0
    widest_page_bytes: int = 0  # in any pipeline stage
    pool_tokens: int = 0  # 0 when nothing is left
    needed_tokens: int = 0  # the least pool with which the config is obeyed

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.workspace_bytes + self.needed_tokens * self.token_bytes

    @property
    def fits(self) -> bool:
        room = self.budget_bytes - self.weight_bytes - self.workspace_bytes
        return room >= 0 and self.pool_tokens >= self.needed_tokens


def gpu_workspace_bytes(plan: Plan, architecture: Architecture) -> int:
    """An estimate of all but weights and KV. A rank measures the real figure when it starts."""
    graphs = GIB // 2 if plan.cuda_graphs else 0
    collectives = GIB if plan.parallel.pp * plan.tp > 1 else 0
    return CUDA_CONTEXT_BYTES + graphs + collectives + _step_bytes(plan, architecture)


def _step_bytes(plan: Plan, architecture: Architecture) -> int:
    """Activations of the widest block at a full batch, logits, and the table of tokens."""
    widest = max(_branch_values(block.branch, plan) for block in architecture.blocks)
    residuals = 4 * architecture.streams * architecture.hidden
    values = plan.scheduler.max_batch_tokens * (residuals + widest)
    shard = Shard(0, plan.parallel.layer_ranks)
    costs = [block.branch.cost(shard, plan.max_len) for block in architecture.blocks]
    if plan.speculation:
        values += plan.max_decodes * sum(cost.set_aside for cost in costs)
    logits = plan.max_decodes * 3 * architecture.vocabulary
    token_table = plan.scheduler.max_running * plan.max_len
    scratch = max(cost.scratch_bytes for cost in costs)
    return values * DTYPE_BYTES[plan.dtype] + 4 * (logits + token_table) + scratch


def _branch_values(branch: LayerSpec, plan: Plan) -> int:
    """Values that one token holds at once inside a branch."""
    parallel = plan.parallel
    values = branch.cost(Shard(0, parallel.layer_ranks), plan.max_len).workspace
    if (moe := branch.moe) and parallel.expert_parallel:
        values += 3 * moe.routing.top_k * (moe.width - moe.width // parallel.layer_ranks)
        # Every rank's tokens come in and go back, each through a send and a receive buffer.
        values += 4 * parallel.tp * moe.hidden if parallel.mode == "dp_attention" else 0
    return values


def _ranks_sharing_memory(parallel: ParallelPlan, hardware: Hardware) -> int:
    on_node = hardware.ranks_on_node(parallel.ranks)
    if not hardware.gpu:
        return on_node
    return cdiv(on_node, hardware.gpu_count or 1) if parallel.share_device else 1


def budget_bytes(plan: Plan, hardware: Hardware) -> int:
    budget = int(hardware.memory_bytes * plan.memory_fraction)
    budget = min(budget, budget if hardware.free_bytes is None else hardware.free_bytes)
    return budget // _ranks_sharing_memory(plan.parallel, hardware)


def account(plan: Plan, layout: Layout, hardware: Hardware, *, max_len_is_fixed: bool) -> Memory:
    architecture, cache = layout.architecture, plan.cache
    parallel, sharing = plan.parallel, _ranks_sharing_memory(plan.parallel, hardware)
    budget = budget_bytes(plan, hardware)
    workspace = (gpu_workspace_bytes if hardware.gpu else _step_bytes)(plan, architecture)
    workspace += plan.images.workspace_bytes + plan.images.held_bytes if plan.images else 0
    workspace += layout.widened_bytes(parallel.layer_ranks) if hardware.gpu else 0
    shard = Shard(0, parallel.layer_ranks)
    draft_weights = draft_bytes(plan, layout)
    stages = []
    for index in range(parallel.pp):
        stage = architecture.stage(index, parallel.pp)
        slots = slot_values(plan.lora, stage, shard) * DTYPE_BYTES[plan.dtype] if plan.lora else 0
        held = layout.rank_bytes(parallel, index) + draft_weights + slots
        stages.append((held, lay_out(plan, stage).page_bytes))
    # All stages hold the same pages, so the one with the least room decides.
    weights, page_bytes = min(stages, key=lambda each: (budget - workspace - each[0]) / each[1])
    pool = cache.tokens_in(max(0, budget - weights - workspace) // page_bytes)

    chunk = plan.scheduler.max_batch_tokens
    least = plan.max_len if max_len_is_fixed else min(plan.max_len, LEAST_USEFUL_POOL)
    needed = cache.pool_tokens_for(least, chunk)
    if cache.pool_tokens is not None:
        needed = cache.pool_tokens
        pool = min(pool, needed)
    elif not hardware.gpu:
        share = int(hardware.memory_bytes * CPU_POOL_SHARE) // sharing // page_bytes
        each = max(
            cache.pool_tokens_for(plan.max_len, chunk), round_up(plan.max_len, cache.page_size)
        )
        pool = min(pool, max(cache.tokens_in(share), needed), plan.scheduler.max_running * each)
    return Memory(
        budget_bytes=budget,
        weight_bytes=weights,
        workspace_bytes=workspace,
        token_bytes=cdiv(page_bytes * cache.pages_a_block, cache.page_size),
        page_bytes=page_bytes,
        widest_page_bytes=max(size for _, size in stages),
        pool_tokens=pool,
        needed_tokens=needed,
    )


def format_bytes(count: float) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("GiB", GIB), ("MiB", 2**20)) if count >= size),
        ("KiB", 2**10),
    )
    return f"{count / size:,.1f} {unit}"
