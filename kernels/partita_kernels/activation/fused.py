import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.reference import SILU_LIMIT, SWIGLU_ALPHA, SWIGLU_LIMIT, halves
from partita_kernels.activation_quant.fused import row_block, store_quantized
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import GROUP, Activations, Encoding, cdiv

LIMIT, ALPHA = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_ALPHA)
SILU_MOST = tl.constexpr(SILU_LIMIT)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x), ieee_rounding=False)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * sigmoid(x)
    elif ACTIVATION == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        return gate * sigmoid(ALPHA * gate) * (tl.clamp(up, -LIMIT, LIMIT) + 1.0)
    elif ACTIVATION == "clamped_silu":
        gate = tl.minimum(gate, SILU_MOST, propagate_nan=tl.PropagateNan.ALL)
        return gate * sigmoid(gate) * tl.clamp(up, -SILU_MOST, SILU_MOST)
    else:
        return activate(gate, ACTIVATION) * up


# As `reference.gated`. Both tensors are contiguous.
# Grid: (T, cdiv(WIDTH, C)).
@triton.jit
def _gated(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * C + tl.arange(0, C)
    inside = columns < WIDTH
    gate_up += token * HALVES * WIDTH + columns
    result = tl.load(gate_up, inside).to(tl.float32)
    if HALVES == 2:
        result = activate_gated(result, tl.load(gate_up + WIDTH, inside).to(tl.float32), ACTIVATION)
    else:
        result = activate(result, ACTIVATION)
    tl.store(out + token * WIDTH + columns, result, inside)


def gated(gate_up: Tensor, activation: str) -> Tensor:
    assert gate_up.is_contiguous()
    tokens, width = gate_up.shape[0], gate_up.shape[1] // halves(activation)
    out = gate_up.new_empty(tokens, width)
    grid = (tokens, cdiv(width, 1024))
    launch(_gated, grid, gate_up, out, width, activation, halves(activation), 1024)
    return out


# As `reference.gate_heads`. A line is one head of one token; x and the results are contiguous.
# Grid: (cdiv(lines, R),).
@triton.jit(do_not_specialize=["count"])
def _gate_heads(
    x: tl.tensor,
    gates: tl.tensor,
    plain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    lines, columns = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, C)[None, :]
    inside, wide = (lines < count)[:, None] & (columns < DIM), lines.to(tl.int64)
    gates += ((lines // HEADS).to(tl.int64) * TOKEN_STRIDE + lines % HEADS * HEAD_STRIDE)[:, None]
    values = tl.load(x + wide[:, None] * DIM + columns, inside, 0.0).to(tl.float32)
    values *= sigmoid(tl.load(gates + columns, inside, 0.0).to(tl.float32))
    if codes is None:
        tl.store(plain + wide[:, None] * DIM + columns, values, inside)
    else:
        store_quantized(values, wide, lines < count, codes, scales, DIM, "fp8_group")


def gate_heads(x: Tensor, gates: Tensor, encoding: Encoding) -> Activations:
    assert x.is_contiguous() and gates.stride(2) == 1
    tokens, heads, dim = gates.shape
    quantizes = encoding == "fp8_group" and dim % GROUP == 0
    out = Activations.empty(x, x.dtype, encoding if quantizes else "plain", keep_plain=False)
    rows = max(1, 2048 // row_block(dim))
    sizes = (tokens * heads, heads, dim, *gates.stride()[:2], rows, row_block(dim))
    launch(_gate_heads, (cdiv(tokens * heads, rows),), x, gates, *out, *sizes)
    return out
