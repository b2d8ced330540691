"""One tile of a GEMM: the main loop that dense layers and experts share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from partita_kernels import operands
from partita_kernels.activation.fused import activate, activate_gated
from partita_kernels.activation.reference import halves
from partita_kernels.gpu import current_gpu
from partita_kernels.operands import Encoding, Matrix

GROUP = tl.constexpr(operands.GROUP)


class Tiles(NamedTuple):
    """How a GEMM is cut up. A gated GEMM holds `n` columns of the gate and `n` of up."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    band: int = 8  # tiles of tokens that run together, so that they share weights in L2
    swap: bool = False  # compute the transpose: Hopper's tensor cores want 64 rows
    tma: bool = False  # load through the tensor copy engine
    splits: int = 1  # along the inputs; dense GEMMs only
    span: int = 1  # tiles of outputs that one program takes in turn; experts only


@dataclass(frozen=True)
class GemmVariant:
    """What the kernel is compiled for."""

    m: int
    n: int
    k: int
    band: int
    span: int
    swap: bool
    tma_x: bool
    tma_w: bool
    even_k: bool
    encoding: Encoding
    scale_rows: int
    one_scale: bool  # a tile's columns lie within one block of scales
    activation: str | None


def prepare(
    x: Tensor, weight: Matrix, tiles: Tiles, activation: str | None, gathers: bool
) -> tuple[Any, Any, GemmVariant]:
    """The two operands as the kernel takes them, and its variant."""
    inputs = x.shape[1]
    assert x.stride(1) == 1 and weight.values.is_contiguous() and weight.values.shape[-1] == inputs
    assert weight.encoding != "fp8_group" or operands.GROUP % tiles.k == 0
    aligned = (inputs * x.itemsize | x.stride(0) * x.itemsize | x.data_ptr()) % 16 == 0
    tma_w = tiles.tma and aligned and current_gpu().hopper
    tma_x = tma_w and not gathers
    rows = weight.values.view(-1, inputs)
    up_start = weight.values.shape[-2] // 2 * (halves(activation) - 1)
    variant = GemmVariant(
        m=tiles.m,
        n=tiles.n,
        k=tiles.k,
        band=tiles.band,
        span=tiles.span,
        swap=tiles.swap,
        tma_x=tma_x,
        tma_w=tma_w,
        even_k=inputs % tiles.k == 0,
        encoding=weight.encoding,
        scale_rows=weight.scale_rows,
        one_scale=weight.scale_rows % tiles.n == 0 == up_start % tiles.n,
        activation=activation,
    )
    return (
        TensorDescriptor.from_tensor(x, [tiles.m, tiles.k]) if tma_x else x,
        TensorDescriptor.from_tensor(rows, [tiles.n, tiles.k]) if tma_w else rows,
        variant,
    )


@triton.jit
def tile_order(row_tiles: tl.tensor, outputs: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """This program's tile of tokens and its first output column."""
    per_band = P.band * tl.cdiv(outputs, P.n * P.span)
    first = tl.program_id(0) // per_band * P.band
    height = tl.minimum(row_tiles - first, P.band)
    within = tl.program_id(0) % per_band
    return first + within % height, within // height * (P.n * P.span)


@triton.jit
def _load(
    source: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    inputs: tl.tensor,
    TMA: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    if TMA:
        return source.load([first, k])
    else:
        channels = k + tl.arange(0, P.k)[None, :]
        mask = live[:, None] if P.even_k else live[:, None] & (channels < inputs)
        return tl.load(source + offsets[:, None] + channels, mask, 0.0)


@triton.jit
def _outer(by_token: tl.tensor, by_column: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.swap:
        return by_column[:, None] * by_token[None, :]
    else:
        return by_token[:, None] * by_column[None, :]


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = tl.int32 if P.encoding == "int8" else tl.float32
    if P.swap:
        return tl.dot(w, x.T, total, input_precision="ieee", out_dtype=KIND)
    else:
        return tl.dot(x, w.T, total, input_precision="ieee", out_dtype=KIND)


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    x_scale: tl.tensor,
    w_scales: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    groups: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    if P.encoding != "fp8_group":
        return _dot(x, w, total, P)
    elif P.one_scale:
        scale = x_scale * tl.load(w_scales + first // P.scale_rows * groups)
        return total + _dot(x, w, None, P) * (scale[None, :] if P.swap else scale[:, None])
    else:
        blocks = tl.minimum(first + tl.arange(0, P.n), last) // P.scale_rows
        return total + _dot(x, w, None, P) * _outer(x_scale, tl.load(w_scales + blocks * groups), P)


# The float32 [P.m, P.n] tile of x[rows] @ w[expert].T at `column`, over inputs k_begin to k_end.
#
#   x         [*, inputs]            row stride x_stride; a descriptor reads from `first_row` on
#   w         [experts * height, inputs], where height is `outputs`, or twice that if gated
#   x_scales  [*, groups], w_scales [experts, cdiv(height, P.scale_rows), groups]; None if plain
#   bias      [experts, height] or None
#
# Rows that are not `live`, and columns from `outputs` on, hold anything. Offsets are int64.
@triton.jit
def tile_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_stride: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    GATED: tl.constexpr = P.activation is not None and P.activation != "relu2"
    GROUPED: tl.constexpr = P.encoding == "fp8_group"
    height = 2 * outputs if GATED else outputs
    columns = column + tl.arange(0, P.n)
    inside = columns < outputs
    first = expert * height + column
    x_offsets = rows.to(tl.int64) * x_stride
    w_offsets = (first + tl.arange(0, P.n)).to(tl.int64) * inputs
    up_offsets = (first + outputs + tl.arange(0, P.n)).to(tl.int64) * inputs
    groups = tl.cdiv(inputs, GROUP) if GROUPED else 1
    if P.encoding != "plain":
        w_scales += expert * tl.cdiv(height, P.scale_rows) * groups
    if bias is not None:
        bias += expert * height

    KIND: tl.constexpr = tl.int32 if P.encoding == "int8" else tl.float32
    total = tl.zeros((P.n, P.m) if P.swap else (P.m, P.n), KIND)
    up = total
    for step in range(k_begin // P.k, tl.cdiv(k_end, P.k)):
        k = step * P.k
        tokens = _load(x, first_row, x_offsets, live, k, inputs, P.tma_x, P)
        x_scale = tl.load(x_scales + rows * groups + k // GROUP, live, 0.0) if GROUPED else None
        scales = w_scales + k // GROUP if GROUPED else None
        weights = _load(w, first, w_offsets, inside, k, inputs, P.tma_w, P)
        total = _accumulate(total, tokens, weights, x_scale, scales, column, height - 1, groups, P)
        if GATED:
            weights = _load(w, first + outputs, up_offsets, inside, k, inputs, P.tma_w, P)
            up = _accumulate(
                up, tokens, weights, x_scale, scales, column + outputs, height - 1, groups, P
            )

    result = _finish(total, x_scales, rows, live, w_scales, bias, columns, inside, k_begin, P)
    if GATED:
        ups = _finish(up, x_scales, rows, live, w_scales, bias, columns + outputs, inside, 0, P)
        result = activate_gated(result, ups, P.activation)
    elif P.activation is not None:
        result = activate(result, P.activation)
    return result


@triton.jit
def _finish(
    total: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    k_begin: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    result = total.to(tl.float32)
    if P.encoding == "int8" or P.encoding == "fp8":
        by_token = tl.load(x_scales + rows, live, 0.0)
        result *= _outer(by_token, tl.load(w_scales + columns, inside, 0.0), P)
    if P.swap:
        result = result.T
    if bias is not None:
        result += tl.load(bias + columns, inside & (k_begin == 0), 0.0).to(tl.float32)[None, :]
    return result
