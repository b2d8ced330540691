"""Which GEMMs a rank of the composed model runs: dry steps on tensors without memory."""

from collections import Counter

import torch
from msgspec import structs
from torch import Tensor

from framework.architecture import Shard
from framework.config.schema import Config
from framework.factory.model import build_runner
from framework.parallel.group import Group
from framework.planner.plan import Plan
from framework.planner.planning import check
from framework.runner.graphs import Buckets
from framework.tuning.gemms import Gemm
from framework.tuning.packed import PackedGemm
from partita_kernels.attention.interface import StepShape
from partita_kernels.gemm.choice import MOST_STREAMED_TOKENS
from partita_kernels.gemm.shape import GemmShape
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import UNGROUPED_TOKENS, use_tables
from partita_kernels.gemm.tuned import Tables
from partita_kernels.launch import survey
from partita_kernels.operands import Matrix


class _FirstRank(Group):
    """Collectives that give the right shapes."""

    def __init__(self, ranks: int) -> None:
        self.shard = Shard(0, ranks)

    def all_gather(self, x: Tensor) -> Tensor:
        return x.new_empty(self.shard.size, *x.shape)


class _Census(Tables):
    """Has no table, and counts who asks."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[GemmShape, Matrix] = {}
        self.uses: Counter[GemmShape] = Counter()

    def find(self, shape: GemmShape, weight: Matrix, tokens: int, rules: Tiles) -> None:
        self.weights[shape] = weight
        self.uses[shape] += 1


def _dry_plan(config: Config, plan: Plan) -> Plan:
    """The same GEMMs, among kernels that can run dry."""
    catalog = config.catalog
    options = {"attention": catalog.attention["triton"], "sampler": catalog.sampler["triton"]}
    if plan.moe.name != "triton" and plan.checkpoint.architecture().moe_layers:
        options["moe"] = catalog.moe["triton"]
    plan = check(structs.replace(config, **options)).plan
    parallel = structs.replace(
        plan.parallel, pp=1, decode_dispatcher="standard", prefill_dispatcher="standard"
    )
    cache = structs.replace(plan.cache, host_pages=0)
    return structs.replace(plan, parallel=parallel, cache=cache, speculation=None, lora=None)


def _steps_on_tiles(buckets: Buckets) -> list[StepShape]:
    """Only tiles ask the tables, and on Hopper other kernels take a GEMM at many sizes.

    Tiles are likeliest to get experts with the fewest grouped tokens, a weight-only matrix in the
    smallest mixed step, and an 8-bit one with too many tokens to stream.
    """
    steps = (
        StepShape(min(UNGROUPED_TOKENS + 1, buckets.decodes[-1]), mixed=False),
        StepShape(1, mixed=True),
        StepShape(min(MOST_STREAMED_TOKENS + 1, buckets.mixed[-1]), mixed=True),
    )
    return [buckets.pad(step) for step in steps]


def find_gemms(config: Config, plan: Plan) -> list[Gemm]:
    """Experts first. Nothing is compiled or launched."""
    dry, tables, uses = _dry_plan(config, plan), _Census(), Counter[GemmShape]()
    earlier = use_tables(tables)
    try:
        with survey():
            runner = build_runner(dry, torch.device("meta"), _FirstRank(plan.tp), padded=True)
            for step in _steps_on_tiles(runner.buffers.buckets):
                runner.run_model(step)
                uses, tables.uses = uses | tables.uses, Counter()
    finally:
        use_tables(earlier)
    gemms = []
    for shape, weight in tables.weights.items():
        gemm = Gemm(shape, weight.encoding, plan.dtype, weight.scale_rows, uses=uses[shape])
        if weight.packing:
            gemm = PackedGemm(**structs.asdict(gemm), packing=weight.packing)
        if shape.experts:
            if plan.moe.name != "triton":
                continue
            shared = shape.choices - runner.model.architecture.moe_layers[0].routing.top_k
            routed = (shape.experts - shared) * (plan.tp if plan.parallel.expert_parallel else 1)
            gemm = structs.replace(gemm, routed=routed, shared=shared)
        gemms.append(gemm)
    return sorted(gemms, key=lambda gemm: not gemm.routed)
