"""Experts as two grouped products. A pair is one choice of one token: token * choices + choice."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernels.encoding.fused import encode
from kernels.gemm.invariant import invariant_tiles
from kernels.gemm.tile import Tiles, prepare, tile_order, tile_product
from kernels.gemm.tiling import UNGROUPED_TOKENS, expert_tiles
from kernels.launch import await_inputs, invariant, launch, warps_for
from kernels.operands import Activations, Matrix


class Grouping(NamedTuple):
    ids: Tensor  # [tokens, choices]
    counts: Tensor | None  # [experts]; None when pairs are not grouped
    members: Tensor | None  # [experts, tokens]: each expert's pairs, in order


# List each expert's pairs. A token chooses an expert at most once. Grid: (experts,).
@triton.jit(do_not_specialize=["pairs", "tokens"])
def _group(
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    found = 0
    for first in range(0, pairs, C):
        pair = first + tl.arange(0, C)
        mine = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * tokens + found + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        found += tl.sum(mine)
    tl.store(counts + expert, found)


@triton.jit
def _find_tile(
    tile: tl.tensor, counts: tl.tensor, experts: tl.tensor, E: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """A tile's expert, its first place among that expert's pairs, and its first sorted row."""
    candidates = tl.arange(0, E)
    sizes = tl.load(counts + candidates, candidates < experts, 0)
    tiles = tl.cdiv(sizes, P.m)
    passed = tl.cumsum(tiles, 0) <= tile
    # One reduction carries three sums: experts, their tiles and their rows.
    packed = 1 + (tiles.to(tl.int64) << 16) + (sizes.to(tl.int64) << 40)
    sums = tl.sum(tl.where(passed, packed, 0))
    place = (tile - (sums >> 16 & 0xFFFFFF).to(tl.int32)) * P.m
    return (sums & 0xFFFF).to(tl.int32), place, (sums >> 40).to(tl.int32) + place


# One product for every pair, with its expert's weights. Between the two, rows are sorted by expert.
#
#   gated:  out[sorted row] = activation(gate) * up of x[token]
#   down:   out[pair] = pair_weights[pair] * x[sorted row] @ w.T
#
# Without `counts`, a pair is a tile and its own sorted row. Pairs of no expert are not written.
# Grid: (row_tiles * tiles of outputs,), where row_tiles is an upper bound.
@triton.jit(do_not_specialize=["row_tiles", "tokens", "choices", "experts"])
def _experts(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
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
    if counts is None:
        expert, place, first_row = tl.load(ids + tile), 0, tile
    else:
        expert, place, first_row = _find_tile(tile, counts, experts, E, P)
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
        result = tile_product(
            x, x_scales, inputs, first_row, sources, live,
            w, w_scales, None, expert, column, outputs, inputs, 0, inputs, P,
        )  # fmt: skip
        if P.activation is None:
            result *= gains[:, None]
        columns = column + tl.arange(0, P.n)[None, :]
        tl.store(lines + columns, result, live[:, None] & (columns < outputs))


def group_pairs(ids: Tensor, experts: int) -> Grouping:
    tokens, pairs = len(ids), ids.numel()
    assert ids.is_contiguous()
    if tokens <= UNGROUPED_TOKENS:
        return Grouping(ids, None, None)
    counts, members = ids.new_empty(experts), ids.new_empty(experts, tokens)
    block = 512 if pairs <= 512 else 4096
    warps = warps_for(block, per_thread=8)
    launch(_group, (experts,), ids, counts, members, pairs, tokens, block, num_warps=warps)
    return Grouping(ids, counts, members)


def expert_product(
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
    pairs, outputs = tokens * choices, height // 2 if activation else height
    allocate = values.new_zeros if zeroed else values.new_empty
    out = allocate((pairs, outputs), dtype=weight.dtype)
    row_tiles = pairs
    if grouping.counts is not None:
        busy = min(experts, pairs)
        row_tiles = min(busy + (pairs - busy) // tiles.m, busy * triton.cdiv(tokens, tiles.m))
    x_operand, w_operand, variant = prepare(values, weight, tiles, activation, bool(activation))
    launch(
        _experts,
        (row_tiles * triton.cdiv(outputs, tiles.n * tiles.span),),
        *(x_operand, None if weight.scales is None else x.scales, w_operand, weight.scales),
        *(out, *grouping, pair_weights),
        *(row_tiles, tokens, choices, experts, outputs, inputs),
        triton.next_power_of_2(experts),
        variant,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _tiles(ids: Tensor, weight: Matrix, gated: bool) -> Tiles:
    if invariant():
        return invariant_tiles(ids.numel() > 96 * len(weight.values), weight, gated)
    return expert_tiles(len(ids), ids.shape[1], weight, gated)


def run_experts(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool = False,
) -> Tensor:
    grouping = group_pairs(ids, len(gate_up.values))
    up_tiles, down_tiles = _tiles(ids, gate_up, gated=True), _tiles(ids, down, gated=False)
    inner = encode(expert_product(x, gate_up, grouping, up_tiles, activation), down.encoding)
    out = expert_product(inner, down, grouping, down_tiles, None, weights, zeroed=has_gaps)
    return out.unflatten(0, ids.shape)
