"""Experts as two grouped GEMMs: by tiles, unless a more special kernel takes them."""

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.reference import UNGATED, halves
from partita_kernels.activation_quant.fused import quantize
from partita_kernels.gemm import vector
from partita_kernels.gemm.choice import expert_kernel, pipelines_by_channel
from partita_kernels.gemm.grouping import Grouping, find_tile, group_pairs
from partita_kernels.gemm.tile import Tiles, prepare, tile_matmul, tile_order
from partita_kernels.gemm.tiling import expert_tiles, invariant_tiles
from partita_kernels.launch import await_inputs, invariant, launch
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix, cdiv, next_power_of_2


# One GEMM for every pair, with its expert's weights. Between the two, rows are sorted by expert.
#
#   gated:  out[sorted row] = activation(gate) * up of x[token]
#   down:   out[pair] = pair_weights[pair] * (x[sorted row] @ w.T + bias)
#
# `grouping.py` defines pairs and their tiles. Pairs of no expert are not written.
# Grid: (row_tiles * tiles of outputs,), where row_tiles is an upper bound.
@triton.jit(do_not_specialize=["row_tiles", "tokens", "choices", "experts"])
def _experts(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    pair_weights: tl.tensor,
    row_tiles: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    E: tl.constexpr,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, first_column = tile_order(row_tiles, outputs, P)
    lanes = tl.arange(0, P.m)
    await_inputs(OVERLAP)
    expert, place, first_row = find_tile(tile, ids, counts, experts, E, P)
    if (expert < 0) | (expert >= experts):
        return
    if counts is None:
        live, pairs = lanes == 0, tile + lanes
    else:
        live = place + lanes < tl.load(counts + expert)
        pairs = tl.load(members + expert * tokens + place + lanes, place + lanes < tokens, 0)
    if P.activation is None:
        sources, targets = first_row + lanes, pairs
        gains = tl.load(pair_weights + pairs, live, 0.0)
    else:
        sources, targets = pairs // choices, first_row + lanes
    lines = out + targets.to(tl.int64)[:, None] * outputs
    span = 1 if P.span == 1 else tl.minimum(P.span, tl.cdiv(outputs - first_column, P.n))
    for piece in tl.range(span, flatten=P.span > 1):
        column = first_column + piece * P.n
        result = tile_matmul(
            x,
            x_scales,
            x_stride=inputs,
            first_row=first_row,
            rows=sources,
            live=live,
            w=w,
            w_scales=w_scales,
            bias=bias,
            expert=expert,
            column=column,
            outputs=outputs,
            inputs=inputs,
            k_begin=0,
            k_end=inputs,
            P=P,
        )
        if P.activation is None:
            result *= gains[:, None]
        columns = column + tl.arange(0, P.n)[None, :]
        tl.store(lines + columns, result, live[:, None] & (columns < outputs))


def expert_matmul(
    x: Activations,
    weight: Matrix,
    grouping: Grouping,
    tiles: Tiles,
    activation: str | None = None,
    pair_weights: Tensor | None = None,
    zeroed: bool = False,
) -> Tensor:
    values = x.operand(weight.encoding)
    assert values.is_contiguous()
    experts, height, inputs = weight.values.shape
    tokens, choices = grouping.ids.shape
    pairs, outputs = tokens * choices, height // halves(activation)
    allocate = values.new_zeros if zeroed else values.new_empty
    out = allocate((pairs, outputs), dtype=weight.dtype)
    row_tiles = grouping.row_tiles(experts, tiles.m)
    x_operand, w_operand, variant = prepare(values, weight, tiles, activation, bool(activation))
    launch(
        _experts,
        (row_tiles * cdiv(outputs, tiles.n * tiles.span),),
        *(x_operand, None if weight.scales is None else x.scales, w_operand, weight.scales),
        *(weight.bias, out, *grouping, pair_weights),
        *(row_tiles, tokens, choices, experts, outputs, inputs),
        next_power_of_2(experts),
        variant,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _grouped_matmul(
    x: Activations,
    weight: Matrix,
    grouping: Grouping,
    activation: str | None,
    pair_weights: Tensor | None = None,
    zeroed: bool = False,
) -> Tensor:
    ids, gated = grouping.ids, activation is not None
    if activation != UNGATED and pipelines_by_channel(ids.numel(), weight):
        from partita_kernels.gemm.hopper import pipeline

        return pipeline.expert_matmul(x, weight, grouping, activation, pair_weights, zeroed)
    if invariant():
        tiles = invariant_tiles(ids.numel() > 96 * len(weight.values), weight, gated)
    else:
        tiles = expert_tiles(len(ids), ids.shape[1], weight, gated)
    return expert_matmul(x, weight, grouping, tiles, activation, pair_weights, zeroed)


def _by_tiles(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool,
) -> Tensor:
    grouping = group_pairs(ids, len(gate_up.values))
    inner = quantize(_grouped_matmul(x, gate_up, grouping, activation), down.encoding)
    return _grouped_matmul(inner, down, grouping, None, weights, has_gaps)


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    tokens, choices = ids.shape
    kernel = expert_kernel(tokens, choices, gate_up, gated=True)
    usual = halves(activation) == 2 and gate_up.bias is None
    unsuited = kernel == "pipeline" and not usual
    if unsuited or kernel != expert_kernel(tokens, choices, down, gated=False):
        kernel = "tiles"
    arguments = (x, ids, weights, gate_up, down, activation, has_gaps)
    if kernel == "pipeline":
        from partita_kernels.gemm.hopper import pipeline

        return pipeline.expert_matmuls(*arguments).unflatten(0, ids.shape)
    run = vector.expert_matmuls if kernel == "vectors" else _by_tiles
    return run(*arguments).unflatten(0, ids.shape)


class Backend(MoeBackend):
    run_experts = staticmethod(run_experts)
