"""Two kernels for any mix of adapters: shrink each tile of tokens by A, then expand it by B."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import activate, gated
from partita_kernels.activation.reference import CLAMPED, CLAMPED_SILU
from partita_kernels.launch import await_inputs, few_rows, invariant, launch
from partita_kernels.lora import interface
from partita_kernels.lora.interface import Factors, LoraBackend, Segments, tile_tokens
from partita_kernels.operands import cdiv

FIELDS, CHUNK = tl.constexpr(interface.TILE_FIELDS), tl.constexpr(16)  # ranks at a time


@dataclass(frozen=True)
class _Variant:
    m: int
    n: int
    k: int
    splits: int
    slots: int
    parts: int
    rank: int
    inputs: int
    first_width: int
    second_width: int
    third_width: int
    activation: str | None


@triton.jit
def _load_tile(tiles: tl.tensor, order: tl.tensor, ranks: tl.tensor, V: tl.constexpr) -> tl.tuple:
    tile = tiles + tl.program_id(1) * FIELDS
    slot, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    live = tl.arange(0, V.m) < count
    tokens = tl.load(order + first + tl.arange(0, V.m), live, 0).to(tl.int64)
    return slot.to(tl.int64), tl.load(ranks + slot, count > 0, 0), tokens, live, count


# shrunk[t, split, part, r] = the share of that split of the inputs in x[t] @ down[slot, part, r].
#
# Ranks that the slot does not use are not written. Grid: (parts * splits, tiles).
@triton.jit
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    shrunk: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    ranks: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    slot, rank, tokens, live, _ = _load_tile(tiles, order, ranks, V)
    part, split = tl.program_id(0) % V.parts, tl.program_id(0) // V.parts
    STEPS: tl.constexpr = (V.inputs + V.splits * V.k - 1) // (V.splits * V.k)
    await_inputs(OVERLAP)
    for low in range(0, rank, CHUNK):
        chunk = low + tl.arange(0, CHUNK)
        lines = down + ((slot * V.parts + part) * V.rank + chunk)[:, None] * V.inputs
        total = tl.zeros((V.m, CHUNK), tl.float32)
        for step in range(STEPS):
            channels = ((split * STEPS + step) * V.k + tl.arange(0, V.k))[None, :]
            inside = channels < V.inputs
            rows = tl.load(x + tokens[:, None] * V.inputs + channels, live[:, None] & inside, 0.0)
            weights = tl.load(lines + channels, inside, 0.0)
            total = tl.dot(rows, weights.T, total, input_precision="ieee")
        places = (tokens * V.splits * V.parts + tl.program_id(0)) * V.rank
        tl.store(shrunk + places[:, None] + chunk[None, :], total, live[:, None])


@triton.jit
def _delta(
    shrunk: tl.tensor,
    up: tl.tensor,
    tile: tl.tuple,
    part: tl.tensor,
    before: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """`before` counts the columns of the earlier parts."""
    slot, rank, tokens, live, _ = tile
    up += (before * V.slots + slot * width) * V.rank
    total = tl.zeros((V.m, V.n), tl.float32)
    for low in tl.range(0, rank, CHUNK, num_stages=1):
        chunk = low + tl.arange(0, CHUNK)
        partials = (
            shrunk + ((tokens * V.splits * V.parts + part) * V.rank)[:, None] + chunk[None, :]
        )
        summed = tl.zeros((V.m, CHUNK), tl.float32)
        for split in tl.static_range(V.splits):
            summed += tl.load(partials + split * V.parts * V.rank, live[:, None], 0.0)
        weights = tl.load(up + chunk[:, None] * width + columns, columns < width, 0.0)
        total = tl.dot(summed.to(weights.dtype), weights, total, input_precision="ieee")
    return total


# y[t] += sum(shrunk[t], splits) @ up[slot], part by part. If gated, y stays as it is, and
# out[t] = activation(gate) * up of those sums. Grid: (blocks of each part's columns, tiles).
@triton.jit
def _expand(
    y: tl.tensor,
    out: tl.tensor,
    up: tl.tensor,
    shrunk: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    ranks: tl.tensor,
    y_stride: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = _load_tile(tiles, order, ranks, V)
    _, rank, tokens, live, count = tile
    block, part, before, width = tl.program_id(0), 0, 0, V.first_width
    if V.activation is None:
        if V.parts > 1 and block >= tl.cdiv(V.first_width, V.n):
            block -= tl.cdiv(V.first_width, V.n)
            part, before, width = 1, V.first_width, V.second_width
        if V.parts > 2 and (part == 1) & (block >= tl.cdiv(V.second_width, V.n)):
            block -= tl.cdiv(V.second_width, V.n)
            part, before, width = 2, V.first_width + V.second_width, V.third_width
    columns = (block * V.n + tl.arange(0, V.n))[None, :]
    places = y + tokens[:, None] * y_stride + before + columns
    wanted = live[:, None] & (columns < width)
    await_inputs(OVERLAP)
    if V.activation is None:
        if rank > 0:
            found = tl.load(places, wanted)
            delta = _delta(shrunk, up, tile, part, before, width, columns, V)
            tl.store(places, found + delta, wanted)
    elif count > 0:
        gates, ups = tl.load(places, wanted, 0.0), tl.load(places + width, wanted, 0.0)
        gate = gates + _delta(shrunk, up, tile, 0, 0, width, columns, V)
        other = ups + _delta(shrunk, up, tile, 1, width, width, columns, V)
        result = activate(gate, V.activation) * other
        tl.store(out + tokens[:, None] * width + columns, result, wanted)


def add_deltas(
    y: Tensor, x: Tensor, factors: Factors, segments: Segments, activation: str | None = None
) -> Tensor:
    if activation in (CLAMPED, CLAMPED_SILU):  # `_expand` cannot clamp
        return gated(add_deltas(y, x, factors, segments), activation)
    assert x.is_contiguous() and y.stride(1) == 1
    (slots, parts, rank, inputs), tokens = factors.down.shape, len(x)
    m = tile_tokens(tokens)
    most = 4 if invariant() else 8 if m == 16 else 4 if tokens <= 2048 else 1
    splits = max(1, min(most, inputs // 512))
    widths = (factors.widths[0], *(*factors.widths[1:], 0, 0)[:2])
    variant = _Variant(
        m=m,
        n=256 if m == 16 else 128,
        k=512 // x.itemsize if few_rows(tokens) else 128,
        splits=splits,
        slots=slots,
        parts=parts,
        rank=rank,
        inputs=inputs,
        first_width=widths[0],
        second_width=widths[1],
        third_width=widths[2],
        activation=activation,
    )
    shrunk = x.new_empty(tokens, splits, parts, rank, dtype=torch.float32)
    lists, tiles = (segments.tiles, segments.order, segments.ranks), len(segments.tiles)
    launch(_shrink, (parts * splits, tiles), x, factors.down, shrunk, *lists, variant, num_stages=3)
    out = y.new_empty(tokens, widths[0]) if activation else y
    blocks = sum(cdiv(width, variant.n) for width in widths[: 1 if activation else parts])
    operands = (y, out, factors.up, shrunk, *lists, y.stride(0))
    launch(_expand, (blocks, tiles), *operands, variant, num_warps=4 if m == 16 else 8)
    return out


class Backend(LoraBackend):
    add_deltas = staticmethod(add_deltas)
