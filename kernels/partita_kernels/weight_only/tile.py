"""One tile of a GEMM, for a few tokens or for an expert's."""

from dataclasses import dataclass

import triton
import triton.language as tl

from partita_kernels.activation.fused import activate, activate_gated
from partita_kernels.activation.reference import halves
from partita_kernels.gemm.tile import Tiles
from partita_kernels.operands import Matrix
from partita_kernels.weight_only.decoding import (
    Packed,
    decode_run,
    describe,
    load_words,
    row_factors,
    run_inputs,
)


@dataclass(frozen=True)
class GemmVariant(Packed):
    m: int
    n: int
    k: int
    band: int
    activation: str | None
    halves: int
    span: int = 1  # for `tile_order`


def variant_of(weight: Matrix, tiles: Tiles, activation: str | None) -> GemmVariant:
    return GemmVariant(
        **describe(weight),
        m=tiles.m,
        n=tiles.n,
        k=tiles.k,
        band=tiles.band,
        activation=activation,
        halves=halves(activation),
    )


# The float32 [P.m, P.n] tile of x[rows] @ w[expert].T at `column`, over inputs k_begin to k_end.
#
#   x        [*, P.inputs]  row stride x_stride
#   weights  `decoding.tensors` of [experts * height] rows; height is outputs * P.halves
#   bias     [experts * height] or None
#
# Rows that are not `live`, and columns from `outputs` on, hold anything. Offsets are int64.
@triton.jit
def tile_matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    weights: tl.tuple,
    bias: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    outputs: tl.tensor,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    GATED: tl.constexpr = P.halves == 2
    KIND: tl.constexpr = x.dtype.element_ty
    columns = tl.minimum(column + tl.arange(0, P.n), outputs - 1)
    lines = (expert * P.halves * outputs + columns).to(tl.int64)
    x += rows.to(tl.int64)[:, None] * x_stride
    total = tl.zeros((P.n, P.m), tl.float32)
    up = total
    for step in range(k_begin // P.k, tl.cdiv(k_end, P.k)):
        words = load_words(weights, lines, step, P)
        if GATED:
            up_words = load_words(weights, lines + outputs, step, P)
        for J in tl.static_range(4):
            inputs = run_inputs(step * P.k, J, P)
            inside = live[:, None] if P.inputs % P.k == 0 else live[:, None] & (inputs < P.inputs)
            tokens = tl.load(x + inputs, inside, 0.0).T
            w = decode_run(weights, words, expert, lines, step, J, KIND, P)
            total = tl.dot(w, tokens, total, input_precision="ieee")
            if GATED:
                w = decode_run(weights, up_words, expert, lines + outputs, step, J, KIND, P)
                up = tl.dot(w, tokens, up, input_precision="ieee")

    total *= row_factors(weights, lines, P)
    if bias is not None:
        total += tl.where(k_begin == 0, tl.load(bias + lines).to(tl.float32), 0.0)[:, None]
    if GATED:
        up *= row_factors(weights, lines + outputs, P)
        if bias is not None:
            up += tl.load(bias + lines + outputs).to(tl.float32)[:, None]
        total = activate_gated(total, up, P.activation)
    elif P.activation is not None:
        total = activate(total, P.activation)
    return total.T
