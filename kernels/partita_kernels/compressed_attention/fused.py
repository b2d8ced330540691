"""What comes before and after the attention: rotations, and the writes to the caches."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.compressed_attention.attention import attend, attend_groups
from partita_kernels.compressed_attention.lines import (
    Head,
    line_numbers,
    load_angles,
    rms_normalize,
    rotate,
    rotated_pairs,
    table_of,
)
from partita_kernels.compressed_attention.reference import Lines
from partita_kernels.launch import await_inputs, launch, padded_width
from partita_kernels.operands import cdiv, next_power_of_2

__all__ = [
    "attend",
    "attend_groups",
    "average",
    "compress",
    "copy_and_store",
    "norm_rope_and_store",
    "rotate_heads",
]

TILE_VALUES = 4096


@dataclass(frozen=True)
class _Heads(Head):
    heads: int
    block: int  # heads a program
    group: int  # heads a group
    back: bool


@dataclass(frozen=True)
class _Groups(Head):
    ratio: int
    series: int  # 2: an entry also pools the group before its own
    block: int  # tokens at once
    page: int


# As `reference.rotate_heads`. x is [T, heads, dim] and `out` [groups, T, group, dim], both
# contiguous. `eps` may be None. Grid: (T, cdiv(heads, block)).
@triton.jit
def _rotate_heads(
    x: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, H.width)[None, :]
    heads = tl.program_id(1) * H.block + tl.arange(0, H.block)[:, None]
    inside = (heads < H.heads) & (channels < H.dim)
    values = tl.load(x + (token * H.heads + heads) * H.dim + channels, inside, 0.0).to(tl.float32)
    if eps is not None:
        values = rms_normalize(values, eps, H)
    cos, sin = load_angles(angles + token * 2 * H.pairs, H)
    values = rotate(values, cos, -sin if H.back else sin)
    lines = (heads // H.group * tl.num_programs(0) + token) * H.group + heads % H.group
    tl.store(out + lines * H.dim + channels, values, inside)


# Write each row of x to its slot. With a `norm` and `angles`, it is normed and rotated first.
# Grid: (T,). The cache is [slots, dim], contiguous.
@triton.jit
def _store_rows(
    x: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, H.width)[None, :]
    inside = channels < H.dim
    values = tl.load(x + token * STRIDE + channels, inside, 0.0).to(tl.float32)
    if norm is not None:
        values = rms_normalize(values, eps, H) * tl.load(norm + channels, inside, 0.0).to(
            tl.float32
        )
        cos, sin = load_angles(angles + token * 2 * H.pairs, H)
        values = rotate(values, cos, sin)
    tl.store(cache + tl.load(slots + token) * H.dim + channels, values, inside)


# As `reference.compress`. A line of `inputs` is [2, series, dim], and `bias` [ratio, series, dim].
# Grid: (T,). Only the programs of tokens that complete a group do anything.
@triton.jit(do_not_specialize=["input_stride", "entry_stride"])
def _compress(
    rows: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    input_table: tl.tensor,
    input_stride: tl.tensor,
    entries: tl.tensor,
    entry_table: tl.tensor,
    entry_stride: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    frequencies: tl.tensor,
    eps: tl.tensor,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    length = tl.load(positions + tl.program_id(0)) + 1
    if length % G.ratio != 0:
        return
    row, channels = tl.load(rows + tl.program_id(0)).to(tl.int64), tl.arange(0, G.width)[None, :]
    HALF: tl.constexpr = G.series * G.dim
    inside, first = channels < G.dim, length - G.series * G.ratio
    total, row_sum = tl.zeros((1, G.width), tl.float32), tl.zeros((1, G.width), tl.float32)
    row_max = tl.full((1, G.width), float("-inf"), tl.float32)
    for start in range(tl.maximum(first, 0), length, G.block):
        places = start + tl.arange(0, G.block)[:, None]
        live = places < length
        lines = line_numbers(input_table + row * input_stride, places, live, 1, G.page)
        columns = (places - first) // G.ratio * G.dim + channels
        sources, held = inputs + lines * 2 * HALF + columns, live & inside
        gates = tl.load(sources + HALF, held, 0.0).to(tl.float32)
        gates += tl.load(bias + places % G.ratio * HALF + columns, held, 0.0)
        gates = tl.where(live, gates, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(gates, 0, keep_dims=True))
        weights, decay = tl.exp(gates - new_max), tl.exp(row_max - new_max)
        values = tl.load(sources, held, 0.0).to(tl.float32)
        total = total * decay + tl.sum(weights * values, 0, keep_dims=True)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 0, keep_dims=True)
    entry = total / row_sum
    if norm is not None:
        entry = rms_normalize(entry, eps, G) * tl.load(norm + channels, inside, 0.0).to(tl.float32)
    pairs, rotates = rotated_pairs(G)
    angles = (length - G.ratio).to(tl.float32) * tl.load(frequencies + pairs, rotates, 0.0)
    entry = rotate(entry, tl.cos(angles), tl.sin(angles))
    pages = entry_table + row * entry_stride
    line = line_numbers(pages, length // G.ratio - 1, length > 0, G.ratio, G.page)
    tl.store(entries + line * G.dim + channels, entry, inside)


# As `reference.average`. Grid: (T,), of which only the tokens that complete a group do anything.
@triton.jit(do_not_specialize=["input_stride", "entry_stride"])
def _average(
    rows: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    input_table: tl.tensor,
    input_stride: tl.tensor,
    entries: tl.tensor,
    entry_table: tl.tensor,
    entry_stride: tl.tensor,
    norm: tl.tensor,
    frequencies: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    first = tl.load(positions + tl.program_id(0)) + 1 - G.ratio
    if first % G.ratio != 0:
        return
    row, channels = tl.load(rows + tl.program_id(0)).to(tl.int64), tl.arange(0, G.width)[None, :]
    places = first + tl.arange(0, G.ratio)[:, None]
    inputs += line_numbers(input_table + row * input_stride, places, places >= 0, 1, G.page) * G.dim
    rotates, inside = channels < 2 * G.pairs, channels < G.dim
    partners = tl.where(rotates, (channels + G.pairs) % (2 * G.pairs), channels)
    own = _normed_mean(inputs, norm, channels, eps, G)
    other = _normed_mean(inputs, norm, partners, eps, G)
    angles = first.to(tl.float32) * tl.load(frequencies + channels % G.pairs)
    sin = tl.where(channels < G.pairs, -tl.sin(angles), tl.sin(angles))
    entry = tl.where(rotates, (own * tl.cos(angles) + other * sin) * gain, own)
    pages = entry_table + row * entry_stride
    line = line_numbers(pages, first // G.ratio, first >= 0, G.ratio, G.page)
    tl.store(entries + line * G.dim + channels, entry, inside)


@triton.jit
def _normed_mean(
    lines: tl.tensor, norm: tl.tensor, channels: tl.tensor, eps: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """`channels` are all of a line's, in any order."""
    values = tl.load(lines + channels, channels < G.dim, 0.0).to(tl.float32)
    gains = 1 + tl.load(norm + channels, channels < G.dim, 0.0).to(tl.float32)
    return rms_normalize(tl.sum(values, 0, keep_dims=True) / G.ratio, eps, G) * gains


def _rows_of_tile(rows: int, width: int) -> int:
    return min(next_power_of_2(rows), max(1, TILE_VALUES // width))


def rotate_heads(
    x: Tensor, angles: Tensor, *, eps: float | None = None, back: bool = False, groups: int = 1
) -> Tensor:
    assert x.is_contiguous()
    (tokens, heads, dim), width = x.shape, padded_width(x.shape[2])
    block = _rows_of_tile(heads, width)
    variant = _Heads(dim, width, angles.shape[2], heads, block, heads // groups, back)
    out = x.new_empty(groups, tokens, heads // groups * dim)
    launch(_rotate_heads, (tokens, cdiv(heads, block)), x, angles, out, eps, variant)
    return out.transpose(0, 1)


def _store(x: Tensor, slots: Tensor, cache: Tensor, pairs: int, *norm: object) -> tuple[()]:
    tokens, dim = x.shape
    assert x.stride(1) == 1 and cache.is_contiguous() and cache.shape[3] == dim
    head = Head(dim, padded_width(dim), pairs)
    launch(_store_rows, (tokens,), x, slots, cache, *norm, x.stride(0), head, num_warps=2)
    return ()


def norm_rope_and_store(
    x: Tensor, angles: Tensor, slots: Tensor, cache: Tensor, *, norm: Tensor, eps: float
) -> tuple[()]:
    return _store(x, slots, cache, angles.shape[2], angles, norm, float(eps))


def copy_and_store(x: Tensor, slots: Tensor, cache: Tensor) -> tuple[()]:
    return _store(x, slots, cache, 0, None, None, None)


def compress(
    inputs: Lines,
    entries: Lines,
    bias: Tensor,
    norm: Tensor | None,
    frequencies: Tensor,
    eps: float,
) -> None:
    dim, ratio, lookup = entries.cache.shape[3], entries.ratio, inputs.lookup
    series, width = bias.shape[1] // dim, padded_width(dim)
    assert bias.is_contiguous() and inputs.cache.shape[3] == 2 * series * dim
    block = _rows_of_tile(series * ratio, width)
    variant = _Groups(dim, width, len(frequencies), ratio, series, block, lookup.page_size)
    tensors = (lookup.rows, lookup.positions, *table_of(inputs), *table_of(entries))
    launch(_compress, (len(lookup.rows),), *tensors, bias, norm, frequencies, float(eps), variant)


def average(
    inputs: Lines, entries: Lines, norm: Tensor, frequencies: Tensor, gain: float, eps: float
) -> None:
    dim, ratio, lookup = entries.cache.shape[3], entries.ratio, inputs.lookup
    assert inputs.cache.shape[3] == dim and ratio.bit_count() == 1
    variant = _Groups(dim, padded_width(dim), len(frequencies), ratio, 1, ratio, lookup.page_size)
    tensors = (lookup.rows, lookup.positions, *table_of(inputs), *table_of(entries))
    numbers = (float(gain), float(eps))
    launch(
        _average, (len(lookup.rows),), *tensors, norm, frequencies, *numbers, variant, num_warps=1
    )
