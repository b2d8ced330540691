"""Dense and expert GEMMs, with the signatures of `gemm` and `moe`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.reference import halves
from partita_kernels.gemm import fused as wide
from partita_kernels.gemm.grouping import Grouping, find_tile, group_pairs
from partita_kernels.gemm.shape import Role
from partita_kernels.gemm.tile import Tiles, tile_order
from partita_kernels.gemm.tiling import UNGROUPED_TOKENS
from partita_kernels.launch import await_inputs, launch
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.operands import Activations, Matrix, cdiv, next_power_of_2
from partita_kernels.weight_only import vector
from partita_kernels.weight_only.decoding import tensors
from partita_kernels.weight_only.layout import inputs_of
from partita_kernels.weight_only.sorting import sort_rows
from partita_kernels.weight_only.tile import tile_matmul, variant_of
from partita_kernels.weight_only.tiling import dense_tiles, expert_tiles, suits_pipeline
from partita_kernels.weight_only.tuned import tuned
from partita_kernels.weight_only.widening import widened

MOST_DECODING_TOKENS, MOST_PIPELINED_TOKENS = 384, 4096


# out[t, s] = the part of x[t] @ w.T (+ bias, gated) that falls in split s of the inputs.
# `out` is contiguous [tokens, splits, outputs]. Grid: (tiles of tokens * tiles of outputs, splits).
@triton.jit(do_not_specialize=["tokens"])
def _packed_dense(
    x: tl.tensor,
    weights: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row_tile, column = tile_order(tl.cdiv(tokens, P.m), outputs, P)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(P.inputs, splits * P.k) * P.k
    k_begin, k_end = split * share, tl.minimum(P.inputs, (split + 1) * share)
    rows, columns = row_tile * P.m + tl.arange(0, P.m), column + tl.arange(0, P.n)
    live = rows < tokens
    await_inputs(OVERLAP)
    result = tile_matmul(
        x,
        x_stride,
        rows,
        live,
        weights,
        bias,
        expert=0,
        column=column,
        outputs=outputs,
        k_begin=k_begin,
        k_end=k_end,
        P=P,
    )
    lines = (rows.to(tl.int64) * splits + split) * outputs
    tl.store(out + lines[:, None] + columns[None, :], result, live[:, None] & (columns < outputs))


# One GEMM for every pair of token and choice, under the contract of `partita_kernels.moe.fused`.
@triton.jit(do_not_specialize=["row_tiles", "tokens", "choices", "experts"])
def _packed_experts(
    x: tl.tensor,
    weights: tl.tuple,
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
    E: tl.constexpr,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, column = tile_order(row_tiles, outputs, P)
    lanes = tl.arange(0, P.m)
    await_inputs(OVERLAP)
    expert, place, first_row = find_tile(tile, ids, counts, experts, E, P)
    if (expert < 0) | (expert >= experts):
        return
    if counts is None:
        live, pairs = lanes == 0, tile + lanes
    else:
        live = place + lanes < tl.load(counts + expert)
        pairs = tl.load(members + expert * tokens + place + lanes, live, 0)
    if P.activation is None:
        sources, targets = first_row + lanes, pairs
    else:
        sources, targets = pairs // choices, first_row + lanes
    result = tile_matmul(
        x,
        x_stride=P.inputs,
        rows=sources,
        live=live,
        weights=weights,
        bias=bias,
        expert=expert,
        column=column,
        outputs=outputs,
        k_begin=0,
        k_end=P.inputs,
        P=P,
    )
    if P.activation is None:
        result *= tl.load(pair_weights + pairs, live, 0.0)[:, None]
    columns = column + tl.arange(0, P.n)[None, :]
    lines = targets.to(tl.int64)[:, None] * outputs
    tl.store(out + lines + columns, result, live[:, None] & (columns < outputs))


def matmul(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    tiles: Tiles,
    activation: str | None = None,
    precise: bool = False,
) -> Tensor:
    """[tokens, tiles.splits, outputs], in float32 if `precise` or split."""
    assert tiles.splits == 1 or not activation
    tokens, outputs = len(x), len(weight.values) // halves(activation)
    dtype = torch.float32 if precise or tiles.splits > 1 else weight.dtype
    out = x.new_empty(tokens, tiles.splits, outputs, dtype=dtype)
    if tiles.tma:
        from partita_kernels.weight_only.hopper import pipelined_matmul

        return pipelined_matmul(x, weight, bias, out, tiles, activation)
    variant = variant_of(weight, tiles, activation)
    launch(
        _packed_dense,
        (cdiv(tokens, tiles.m) * cdiv(outputs, tiles.n), tiles.splits),
        *(x, tensors(weight), bias, out, tokens, outputs, x.stride(0), variant),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _multiply(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None = None,
    *,
    splittable: bool = False,
    precise: bool = False,
) -> Tensor | None:
    """None for so many tokens that the matrix is better widened first."""
    pipelined = suits_pipeline(weight) and x.stride(0) % 8 == 0 == x.data_ptr() % 16
    if len(x) > (MOST_PIPELINED_TOKENS if pipelined else MOST_DECODING_TOKENS):
        return None
    in_parts = pipelined and splittable and vector.is_slow(weight)
    if len(x) == 1 and vector.suits(weight) and not in_parts:
        return vector.vector_matmul(x, weight, bias, activation, precise)[:, None]
    tiles = dense_tiles(len(x), weight, activation, splittable, pipelined)
    if not precise:
        role: Role = "terms" if splittable else "gated" if halves(activation) == 2 else "whole"
        tiles = tuned(role, len(x), 0, weight, tiles)
    return matmul(x, weight, bias, tiles, activation, precise)


def linear(x: Activations, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    found = _multiply(x.operand("plain"), weight, bias)
    return wide.linear(x, widened(weight), bias) if found is None else found[:, 0]


def gated_linear(x: Activations, weight: Matrix, bias: Tensor | None, activation: str) -> Tensor:
    found = _multiply(x.operand("plain"), weight, bias, activation)
    return wide.gated_linear(x, widened(weight), bias, activation) if found is None else found[:, 0]


def linear_partials(
    x: Activations, weight: Matrix, bias: Tensor | None = None, *, precise: bool = False
) -> Tensor:
    found = _multiply(x.operand("plain"), weight, bias, splittable=True, precise=precise)
    if found is None:
        return wide.linear_partials(x, widened(weight), bias, precise=precise)
    return found


def expert_matmul(
    x: Tensor,
    weight: Matrix,
    grouping: Grouping,
    tiles: Tiles,
    activation: str | None = None,
    pair_weights: Tensor | None = None,
    zeroed: bool = False,
) -> Tensor:
    assert x.is_contiguous()
    experts, height, _ = weight.values.shape
    tokens, choices = grouping.ids.shape
    pairs, outputs = tokens * choices, height // halves(activation)
    out = (x.new_zeros if zeroed else x.new_empty)((pairs, outputs))
    row_tiles = grouping.row_tiles(experts, tiles.m)
    variant = variant_of(weight, tiles, activation)
    launch(
        _packed_experts,
        (row_tiles * cdiv(outputs, tiles.n),),
        *(x, tensors(weight), weight.bias, out),
        *(grouping.ids, grouping.counts, grouping.members, pair_weights),
        *(row_tiles, tokens, choices, experts, outputs, next_power_of_2(experts), variant),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _experts_by_tiles(
    x: Tensor,
    grouping: Grouping,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    tiles: tuple[Tiles, Tiles],
    has_gaps: bool,
) -> Tensor:
    if not tiles[0].tma:
        inner = expert_matmul(x, gate_up, grouping, tiles[0], activation)
        return expert_matmul(inner, down, grouping, tiles[1], None, weights, zeroed=has_gaps)
    from partita_kernels.weight_only.hopper import pipelined_matmul

    assert tiles[0].m == tiles[1].m
    pairs = grouping.ids.numel()
    out = (x.new_zeros if has_gaps else x.new_empty)((pairs, down.values.shape[1]))
    inner, rows = x.new_empty(pairs, inputs_of(down)), sort_rows(x, grouping, weights, tiles[0].m)
    pipelined_matmul(rows.x, gate_up, gate_up.bias, inner, tiles[0], activation, rows)
    return pipelined_matmul(inner, down, down.bias, out, tiles[1], None, rows)


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    plain, experts = x.operand("plain"), len(gate_up.values)
    if len(ids) <= UNGROUPED_TOKENS and vector.suits(gate_up) and vector.suits(down):
        out = vector.expert_matmuls(plain, ids, weights, gate_up, down, activation, has_gaps)
        return out.unflatten(0, ids.shape)
    up_rules, down_rules = expert_tiles(ids.numel(), gate_up, down, activation)
    first: Role = "experts_up" if halves(activation) == 2 else "experts_down"
    tiles = (
        tuned(first, len(ids), ids.shape[1], gate_up, up_rules),
        tuned("experts_down", len(ids), ids.shape[1], down, down_rules),
    )
    grouping = group_pairs(ids, experts)
    out = _experts_by_tiles(plain, grouping, weights, gate_up, down, activation, tiles, has_gaps)
    return out.unflatten(0, ids.shape)


class Backend(MoeBackend):
    run_experts = staticmethod(run_experts)
    reference = "partita_kernels.weight_only.reference"
