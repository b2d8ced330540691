"""Experts on `matmul_ogs`, the grouped GEMM of the Triton project's `triton_kernels`."""

from typing import Any

import torch
from torch import Tensor
from triton_kernels.matmul_ogs import (
    GatherIndx,
    PrecisionConfig,
    RoutingData,
    ScatterIndx,
    matmul_ogs,
)
from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
from triton_kernels.tensor import make_ragged_tensor_metadata

from partita_kernels.activation.fused import gated
from partita_kernels.moe import swizzled
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix
from partita_kernels.routing.reference import NO_EXPERT

# Triton compiles a variant for each integer that is 1, a multiple of 16, or neither. Sizes are
# rounded to this, and the kernels that take the grid as a constant are off, to keep variants few.
ROUND = 16
update_opt_flags_constraints({"is_persistent": False, "split_k": 1})


class _Routing(RoutingData):
    def n_blocks(self, n_rows: int, block_m: int) -> int:
        blocks: int = super().n_blocks(n_rows, block_m)
        return blocks + -blocks % ROUND


def _matmul(x: Tensor, weight: Matrix, routing: RoutingData, **options: Any) -> Tensor:
    values, scales = swizzled.operands(weight) if weight.packing else (weight.values.mT, None)
    bias = None if weight.bias is None else weight.bias.float()
    precision = PrecisionConfig(weight_scale=scales)
    out: Tensor = matmul_ogs(x, values, bias, routing, precision_config=precision, **options)
    return out


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    """Pairs of no expert sort last, where no GEMM reaches them, and their partials are zeros."""
    experts, choices, pairs = len(gate_up.values), ids.shape[1], ids.numel()
    rows = pairs + -pairs % ROUND
    keys = ids.new_full((rows,), experts)
    keys[:pairs] = ids.where(ids != NO_EXPERT, experts).flatten()
    sorted_keys, order = keys.sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=keys.dtype, device=keys.device)
    counts = torch.searchsorted(sorted_keys, bounds, out_int32=True).diff()
    places = torch.arange(rows, dtype=keys.dtype, device=keys.device)
    sorted_rows = torch.empty_like(keys).scatter_(0, order, places.where(sorted_keys < experts, -1))
    gains = weights.flatten()[order.clamp_max(pairs - 1)]
    sorted_pairs, tiles = order.int(), make_ragged_tensor_metadata(counts, rows)

    inner = _matmul(
        x.operand("plain"),
        gate_up,
        _Routing(gains, counts, experts, choices, tiles),
        gather_indx=GatherIndx(sorted_pairs, sorted_rows),
    )
    # As one choice of `rows` tokens, which leaves the sum over choices to the next norm.
    partials = _matmul(
        gated(inner, activation),
        down,
        _Routing(gains, counts, experts, 1, tiles),
        scatter_indx=ScatterIndx(sorted_rows, sorted_pairs),
        gammas=gains,
    )
    return partials[:pairs].unflatten(0, ids.shape)


class Backend(MoeBackend):
    run_experts = staticmethod(run_experts)
    swizzles_mxfp4, reference = True, "partita_kernels.moe.swizzled"
