import functools

import torch.nn.functional as F
from torch import Tensor

from partita_kernels.activation_quant.reference import quantize
from partita_kernels.operands import Activations, Encoding

FUNCTIONS = {
    "silu": functools.partial(F.silu),
    "gelu": functools.partial(F.gelu),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
UNGATED = "relu2"  # its MLP has no gate matrix
CLAMPED, SWIGLU_LIMIT, SWIGLU_ALPHA = "clamped_swiglu", 7.0, 1.702  # gpt-oss's
CLAMPED_SILU, SILU_LIMIT = "clamped_silu", 10.0  # DeepSeek V4's


def halves(activation: str | None) -> int:
    """How many of a GEMM's outputs make one of the activation's."""
    return 1 if activation in (None, UNGATED) else 2


def gated(gate_up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, from [tokens, 2 * width] with the gate first; or relu(up) squared."""
    if activation == UNGATED:
        return gate_up.float().relu().square().to(gate_up.dtype)
    gate, up = gate_up.float().chunk(2, dim=-1)
    if activation == CLAMPED:
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return (gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)).to(gate_up.dtype)
    if activation == CLAMPED_SILU:
        gate, up = gate.clamp(max=SILU_LIMIT), up.clamp(-SILU_LIMIT, SILU_LIMIT)
        return (F.silu(gate) * up).to(gate_up.dtype)
    return (FUNCTIONS[activation](gate) * up).to(gate_up.dtype)


def gate_heads(x: Tensor, gates: Tensor, encoding: Encoding) -> Activations:
    """x [tokens, heads * dim] times sigmoid(gates [tokens, heads, dim]), perhaps quantised."""
    return quantize((x * gates.float().sigmoid().flatten(1)).to(x.dtype), encoding)
