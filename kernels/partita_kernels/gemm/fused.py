import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import gated
from partita_kernels.activation.reference import halves
from partita_kernels.activation_quant.fused import quantize
from partita_kernels.gemm import reference
from partita_kernels.gemm.choice import dense_kernel, stream_of, summed_kind, vector_splits
from partita_kernels.gemm.tile import Tiles, prepare, tile_matmul, tile_order
from partita_kernels.gemm.tiling import Kind, dense_tiles, invariant_tiles
from partita_kernels.gemm.vector import vector_matmul
from partita_kernels.launch import await_inputs, invariant, launch
from partita_kernels.norm.fused import sum_partials
from partita_kernels.operands import Activations, Matrix, cdiv


# out[t, s] = the part of x[t] @ w.T (+ bias, gated) that falls in split s of the inputs.
#
#   out  [tokens, splits, outputs]  contiguous, fully overwritten
#
# Grid: (tiles of tokens * tiles of outputs, splits). `tile_matmul` describes the operands.
@triton.jit(do_not_specialize=["tokens"])
def _dense(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row_tile, column = tile_order(tl.cdiv(tokens, P.m), outputs, P)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(inputs, splits * P.k) * P.k
    k_begin, k_end = split * share, tl.minimum(inputs, (split + 1) * share)
    columns = column + tl.arange(0, P.n)
    await_inputs(OVERLAP)
    first_row = row_tile * P.m
    rows = first_row + tl.arange(0, P.m)
    live = rows < tokens
    result = tile_matmul(
        x,
        x_scales,
        x_stride,
        first_row,
        rows,
        live,
        w=w,
        w_scales=w_scales,
        bias=bias,
        expert=0,
        column=column,
        outputs=outputs,
        inputs=inputs,
        k_begin=k_begin,
        k_end=k_end,
        P=P,
    )
    lines = (rows.to(tl.int64) * splits + split) * outputs
    tl.store(out + lines[:, None] + columns[None, :], result, live[:, None] & (columns < outputs))


def matmul(
    x: Activations,
    weight: Matrix,
    bias: Tensor | None,
    tiles: Tiles,
    activation: str | None = None,
    precise: bool = False,
) -> Tensor:
    """[tokens, tiles.splits, outputs], in float32 if `precise` or split."""
    values = x.operand(weight.encoding)
    (tokens, inputs), height = values.shape, len(weight.values)
    outputs = height // halves(activation)
    assert tiles.splits == 1 or not activation
    dtype = torch.float32 if precise or tiles.splits > 1 else weight.dtype
    out = values.new_empty(tokens, tiles.splits, outputs, dtype=dtype)
    x_operand, w_operand, variant = prepare(values, weight, tiles, activation, gathers=False)
    launch(
        _dense,
        (cdiv(tokens, tiles.m) * cdiv(outputs, tiles.n), tiles.splits),
        *(x_operand, None if weight.scales is None else x.scales, w_operand, weight.scales),
        *(bias, out, tokens, outputs, inputs, values.stride(0)),
        variant,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def _multiply(
    x: Activations, weight: Matrix, bias: Tensor | None, kind: Kind, activation: str | None = None
) -> Tensor | None:
    """[tokens, partials, outputs]; None where cuBLAS is faster."""
    tokens, precise = x.tokens, kind == "precise"
    kernel = dense_kernel(tokens, weight, kind, bias is not None)
    if kernel == "vectors":
        splits = vector_splits(weight, kind, bias is not None)
        return vector_matmul(x, weight, bias, activation, precise, splits)
    if kernel == "summed":
        precise = summed_kind(weight, bias is not None) == "precise"
        partials = linear_partials(x, weight, bias, precise=precise)
        return sum_partials(partials, weight.dtype)[:, None]
    if x.codes is None:
        x = quantize(x.operand("plain"), weight.encoding)
    if kernel != "tiles" and weight.encoding == "plain":
        x = Activations(x.operand("plain").contiguous())
    if kernel == "stream" and (stream := stream_of(weight, kind)):
        from partita_kernels.gemm.hopper.streaming import stream_matmul

        return stream_matmul(x, weight, stream, activation)
    if kernel == "pipeline":
        from partita_kernels.gemm.hopper.pipeline import dense_matmul

        return dense_matmul(x, weight, activation)[:, None]
    if invariant():
        tiles: Tiles | None = invariant_tiles(tokens > 512, weight, kind == "gated")
    else:
        tiles = dense_tiles(tokens, weight, kind)
    return matmul(x, weight, bias, tiles, activation, precise) if tiles else None


def logits(x: Tensor, weight: Tensor) -> Tensor:
    head = Matrix(weight, weight.dtype)
    if invariant():
        tiles = invariant_tiles(False, head, gated=False)
        return matmul(Activations(x), head, None, tiles, precise=True)[:, 0]
    if dense_kernel(len(x), head, "precise") == "vectors":
        return vector_matmul(Activations(x), head, None, None, precise=True)[:, 0]
    return reference.logits(x, weight)


def linear(x: Activations, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    partials = _multiply(x, weight, bias, "whole")
    return reference.linear(x, weight, bias) if partials is None else partials[:, 0]


def gated_linear(x: Activations, weight: Matrix, bias: Tensor | None, activation: str) -> Tensor:
    has_gate = halves(activation) == 2
    partials = _multiply(x, weight, bias, "gated", activation) if has_gate else None
    return gated(linear(x, weight, bias), activation) if partials is None else partials[:, 0]


def gated_codes(x: Activations, weight: Matrix, activation: str) -> Activations:
    """The result is quantised only if the GEMM can do that as it stores."""
    if halves(activation) == 2 and dense_kernel(x.tokens, weight, "gated") == "pipeline":
        from partita_kernels.gemm.hopper.pipeline import dense_codes

        codes = quantize(x.operand("plain"), "fp8_group") if x.codes is None else x
        return dense_codes(codes, weight, activation)
    return Activations(gated_linear(x, weight, None, activation))


def linear_partials(
    x: Activations, weight: Matrix, bias: Tensor | None = None, *, precise: bool = False
) -> Tensor:
    partials = _multiply(x, weight, bias, "precise" if precise else "terms")
    return (
        reference.linear_partials(x, weight, bias, precise=precise)
        if partials is None
        else partials
    )
