"""Experts with this activation. Both GEMMs are of the kind that the second one usually is: it
reads rows that are sorted by expert, and writes a row for each pair."""

import torch
from torch import Tensor

from partita_kernels.activation.reference import CLAMPED_SILU
from partita_kernels.activation_quant.fused import quantize
from partita_kernels.clamped_silu.fused import sort_pairs
from partita_kernels.gemm.grouping import Grouping, group_pairs
from partita_kernels.gemm.tiling import expert_tiles
from partita_kernels.moe import fused as scaled
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix
from partita_kernels.weight_only import fused as packed
from partita_kernels.weight_only.tiling import _portable


def _multiply(x: Tensor, weight: Matrix, grouping: Grouping, gains: Tensor, zeroed: bool) -> Tensor:
    tokens, choices = grouping.ids.shape
    if weight.packing:
        rows = 1.5 * tokens * choices / len(weight.values)  # loads are uneven
        tiles = _portable(rows, weight, None)
        return packed.expert_matmul(x, weight, grouping, tiles, None, gains, zeroed)
    tiles, operand = expert_tiles(tokens, choices, weight, False), quantize(x, weight.encoding)
    return scaled.expert_matmul(operand, weight, grouping, tiles, None, gains, zeroed)


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    assert activation == CLAMPED_SILU
    experts = len(gate_up.values)
    grouping = group_pairs(ids, experts)
    inputs = sort_pairs(x.operand("plain"), grouping, experts, is_gated=False)
    both = _multiply(inputs, gate_up, grouping, torch.ones_like(weights), zeroed=False)
    inner = sort_pairs(both, grouping, experts, is_gated=True)
    return _multiply(inner, down, grouping, weights, zeroed=has_gaps).unflatten(0, ids.shape)


class Backend(MoeBackend):
    run_experts = staticmethod(run_experts)
    reads_plain = True


class PackedBackend(Backend):
    reference = "partita_kernels.weight_only.reference"
