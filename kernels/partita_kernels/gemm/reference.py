import torch
import torch.nn.functional as F
from torch import Tensor

from partita_kernels.activation.reference import gated
from partita_kernels.activation_quant.reference import dequantize, quantize
from partita_kernels.operands import Activations, Matrix

FEW_ROWS, PIECES = 64, 16


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. For a few rows, the CPU's BLAS is faster by half on pieces of the transpose."""
    rows, (outputs, inputs) = x.shape[0], weight.shape
    plain = x.is_cpu and x.dtype == torch.float32 and type(weight) is Tensor
    if not plain or not 0 < rows <= FEW_ROWS or outputs % PIECES or not outputs:
        return F.linear(x, weight, bias)
    pieces = torch.bmm(weight.reshape(PIECES, -1, inputs), x.T.expand(PIECES, -1, -1))
    out = pieces.view(outputs, rows).T.contiguous()
    return out if bias is None else out.add_(bias)


def _matmul(x: Activations, weight: Matrix, bias: Tensor | None, precise: bool) -> Tensor:
    if x.codes is None and weight.encoding != "plain":
        x = quantize(x.operand("plain"), weight.encoding)
    inputs, weights = x.operand(weight.encoding), weight.values
    if weight.scales is not None and x.scales is not None:
        inputs, weights = (
            dequantize(inputs, x.scales),
            dequantize(weights, weight.scales, weight.scale_rows),
        )
    elif precise:
        inputs, weights = inputs.float(), weights.float()
    return _multiply(inputs, weights, None if bias is None else bias.to(inputs.dtype))


def linear(x: Activations, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, as [tokens, outputs]. `x` is quantised here if it is not yet."""
    return _matmul(x, weight, bias, precise=False).to(weight.dtype)


def gated_linear(x: Activations, weight: Matrix, bias: Tensor | None, activation: str) -> Tensor:
    """The gated activation of `linear`, whose weight holds the gate's rows first."""
    return gated(_matmul(x, weight, bias, precise=False), activation).to(weight.dtype)


def gated_codes(x: Activations, weight: Matrix, activation: str) -> Activations:
    """`gated_linear` between two matrices in fp8_block, as the second one's input."""
    return quantize(gated_linear(x, weight, None, activation), "fp8_group")


def linear_partials(
    x: Activations, weight: Matrix, bias: Tensor | None = None, *, precise: bool = False
) -> Tensor:
    """[tokens, partials, outputs] that sum to `linear`; in float32 if `precise`.

    The consumer adds the partials up, so a GEMM can be split along its inputs at no cost.
    """
    dtype = torch.float32 if precise else weight.dtype
    return _matmul(x, weight, bias, precise).to(dtype)[:, None]


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in float32, without a float32 copy of the weight."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return _multiply(x, weight).float()
