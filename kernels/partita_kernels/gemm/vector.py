"""GEMMs of a single token, where waiting for the weights is all that takes time.

A program holds a few whole rows of weights in registers. It asks for them while the kernel before
it still runs, and quantises its own input, which saves a launch. One persistent kernel for a whole
MoE block takes twice as long as these overlapped launches on an H100.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels import operands
from partita_kernels.activation.fused import activate, activate_gated
from partita_kernels.activation.reference import halves
from partita_kernels.activation_quant.fused import row_block, scale_of, to_codes
from partita_kernels.gemm.choice import LONGEST_VECTOR_BYTES
from partita_kernels.gemm.packed import row_dots
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_cycles, await_inputs, clock, launch
from partita_kernels.operands import Activations, Encoding, Matrix

GROUP = tl.constexpr(operands.GROUP)
# For a matrix up to this size, most programs start at once. Their loads would hold up the few of
# the kernel before, so the first wave spaces them out at the pace of the memory.
STAGGERED_BYTES = 16 << 20
REGISTERS = 65536  # of an SM


@dataclass(frozen=True)
class _Variant:
    n: int  # outputs a program
    k: int  # the inputs, padded
    adjacent: int  # inputs that a thread reads at once
    packed: bool  # and whether it multiplies them at once
    inputs: int  # of a split
    splits: int
    outputs: int
    stride: int  # of the input's rows
    choices: int
    encoding: Encoding
    scale_rows: int
    activation: str | None
    halves: int
    first_wave: int  # programs


@triton.jit
def _channels(V: tl.constexpr) -> tl.tensor:
    """Weights and input must get the same layout, or one would pass through shared memory."""
    return tl.max_contiguous(tl.arange(0, V.k), V.adjacent)[None, :]


@triton.jit
def _split(V: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % V.splits


@triton.jit
def _by_channel(by_group: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.reshape(by_group[:, None].broadcast_to(V.k // GROUP, GROUP), (1, V.k))


@triton.jit
def _group_scales(first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    groups = tl.arange(0, V.k // GROUP)
    return _by_channel(tl.load(first + groups, groups * GROUP < V.inputs, 0.0), V)


@triton.jit
def _load_rows(
    w: tl.tensor, w_scales: tl.tensor, expert: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Weights [V.n, V.k] from row `first` on, and their scales."""
    HEIGHT: tl.constexpr = V.outputs * V.halves
    rows = expert.to(tl.int64) * HEIGHT + first + tl.arange(0, V.n)
    lines = rows * V.splits + _split(V)
    weights = tl.load(w + lines[:, None] * V.inputs + _channels(V), _channels(V) < V.inputs, 0.0)
    if V.encoding == "fp8_group":
        block = expert * tl.cdiv(HEIGHT, V.scale_rows) + first // V.scale_rows
        return weights, _group_scales(w_scales + block * tl.cdiv(V.inputs, GROUP), V)
    elif V.encoding == "plain":
        return weights, 1.0
    else:
        return weights, tl.load(w_scales + rows)


@triton.jit
def _load_input(x: tl.tensor, x_scales: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Values [1, V.k] and their scales. Without `x_scales`, they are quantised here."""
    x += _split(V) * V.inputs
    values = tl.load(x + row * V.stride + _channels(V), _channels(V) < V.inputs, 0.0)
    tl.debug_barrier()  # or ptxas saves registers by leaving some loads for later
    if V.encoding == "plain":
        return values, 1.0
    elif x_scales is not None and V.encoding == "fp8_group":
        return values, _group_scales(x_scales + row * tl.cdiv(V.inputs, GROUP), V)
    elif x_scales is not None:
        return values, tl.load(x_scales + row)
    elif V.encoding == "fp8_group":
        groups = tl.reshape(values, (V.k // GROUP, GROUP)).to(tl.float32)
        scales = _by_channel(scale_of(groups, V.encoding), V)
        return to_codes(values * (1.0 / scales), V.encoding), scales
    else:
        scale = scale_of(values.to(tl.float32), V.encoding)
        return to_codes(values * (1.0 / scale)[:, None], V.encoding), scale


@triton.jit
def _multiply(x: tl.tuple, w: tl.tuple, V: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = tl.int32 if V.encoding == "int8" else tl.float32
    scale = x[1] * w[1]
    if V.packed and V.encoding == "fp8_group":
        return row_dots(w[0], x[0], scale, V.adjacent, V.inputs)
    elif V.packed:
        return row_dots(w[0], x[0], None, V.adjacent, V.inputs) * scale
    elif V.encoding == "fp8_group":
        return tl.sum(w[0].to(KIND) * (x[0].to(KIND) * scale), 1)
    else:
        return tl.sum(w[0].to(KIND) * x[0].to(KIND), 1) * scale


# out[row, split] = that part of x[row] @ w.T (+ bias, gated). Only plain weights are split.
# With `ids`, a row is a pair, as in `moe/fused.py`. A down GEMM reads them at once: the gated one
# before it has waited for them.
#
# Grid: (outputs / V.n * V.splits, rows). All tensors are contiguous. V.n divides the outputs, and a
# block of scales.
@triton.jit
def _vector(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    pair_weights: tl.tensor,
    stagger: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GATED: tl.constexpr = V.halves == 2
    FIRST: tl.constexpr = V.activation is not None  # of an MLP's two GEMMs
    AWAITS_ROUTER: tl.constexpr = FIRST and ids is not None
    first, row = tl.program_id(0) // V.splits * V.n, tl.program_id(1)
    await_inputs(OVERLAP and AWAITS_ROUTER)
    if OVERLAP and ids is None:
        await_cycles(
            clock(), tl.where(tl.program_id(0) < V.first_wave, tl.program_id(0) * stagger, 0.0)
        )
    expert = row * 0 if ids is None else tl.load(ids + row, cache_modifier=".cg")
    weights = _load_rows(w, w_scales, tl.maximum(expert, 0), first, V)
    if GATED:
        ups = _load_rows(w, w_scales, tl.maximum(expert, 0), first + V.outputs, V)
    gain = 1.0 if pair_weights is None else tl.load(pair_weights + row, volatile=True)
    await_inputs(OVERLAP and not AWAITS_ROUTER)
    values = _load_input(x, x_scales, row // V.choices if FIRST else row, V)
    if expert < 0:  # the branch also keeps ptxas from using a load before it has made them all
        return
    columns = first + tl.arange(0, V.n)
    result = _multiply(values, weights, V)
    if bias is not None:
        if ids is not None:
            bias += expert * (V.outputs * V.halves)
        result += tl.load(bias + columns)
    if GATED:
        up = _multiply(values, ups, V)
        if bias is not None:
            up += tl.load(bias + V.outputs + columns)
        result = activate_gated(result, up, V.activation)
    elif FIRST:
        result = activate(result, V.activation)
    tl.store(out + (row * V.splits + _split(V)) * V.outputs + columns, result * gain)


def _shares(weight: Matrix, rows: int, gated: bool, splits: int) -> tuple[int, int]:
    """A program's outputs and warps."""
    height, inputs = weight.values.shape[-2:]
    outputs, row_bytes = height // (1 + gated), row_block(inputs // splits) * weight.values.itemsize
    if weight.encoding != "plain" and row_bytes >= 512:  # packed dot products leave registers free
        warps = max(1, min(4, row_bytes // 1024))
        per_thread = 256 if warps == 1 else 128
    else:
        warps, per_thread = max(1, min(4, row_bytes // 512)), 128 if row_bytes < 512 else 64
    warps *= max(1, row_bytes // LONGEST_VECTOR_BYTES)
    if weight.values.ndim == 3 and weight.encoding == "int8" and row_bytes >= LONGEST_VECTOR_BYTES:
        per_thread *= 2  # or each program would read half as much input as weights
    most = min(per_thread * 32 * warps // (row_bytes << gated), outputs * rows // current_gpu().sms)
    block = weight.scale_rows if weight.encoding == "fp8_group" else 0
    return math.gcd(1 << max(1, most).bit_length() - 1, outputs, block), warps


def _first_wave(weight: Matrix, values: Tensor, rows: int, warps: int, splits: int) -> int:
    """About how many programs start at once, by the registers that their rows and input take."""
    words, size = row_block(values.shape[1] // splits) // 4, weight.values.itemsize
    input_size = size if values.itemsize == size else 5  # to quantise it takes float32
    registers = words * (rows * size + input_size) + 8 * 32 * warps
    return REGISTERS // registers * current_gpu().sms


def _launch(
    x: Activations,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    ids: Tensor | None = None,
    pair_weights: Tensor | None = None,
) -> Tensor:
    encoded = weight.encoding != "plain" and x.codes is not None
    values = x.operand(weight.encoding if encoded else "plain")
    assert values.stride(1) == 1 and weight.values.is_contiguous()
    rows, splits, outputs = out.shape
    inputs = weight.values.shape[-1] // splits
    n, warps = _shares(weight, rows, halves(activation) == 2, splits)
    whole = inputs % 16 == 0 and row_block(inputs) >= 16 * 32 * warps
    packed = whole and weight.encoding != "plain" and not triton.knobs.runtime.interpret
    variant = _Variant(
        *(n, row_block(inputs), 16 // values.itemsize, packed, inputs, splits, outputs),
        values.stride(0) if rows > 1 else inputs,
        *(1 if ids is None else ids.shape[1], weight.encoding, weight.scale_rows, activation),
        halves(activation),
        _first_wave(weight, values, n * halves(activation), warps, splits),
    )
    program_bytes = (
        weight.values.nbytes * n / outputs / splits * (weight.values.nbytes <= STAGGERED_BYTES)
    )
    stagger = program_bytes / current_gpu().bytes_a_cycle
    tensors = (values, x.scales if encoded else None, weight.values, weight.scales, bias, out)
    launch(
        _vector,
        (outputs // n * splits, rows),
        *tensors,
        ids,
        pair_weights,
        stagger,
        variant,
        num_warps=warps,
    )
    return out


def vector_matmul(
    x: Activations,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    precise: bool,
    splits: int = 1,
) -> Tensor:
    """[tokens, splits, outputs], in float32 if `precise` or split."""
    assert splits == 1 or (bias is None and not activation and weight.encoding == "plain")
    dtype = torch.float32 if precise or splits > 1 else weight.dtype
    outputs = len(weight.values) // halves(activation)
    out = weight.values.new_empty(x.tokens, splits, outputs, dtype=dtype)
    return _launch(x, weight, bias, activation, out)


def expert_matmuls(
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool,
) -> Tensor:
    """[pairs, hidden]. Each pair reads its expert by itself."""
    assert x.operand(gate_up.encoding).is_contiguous() and ids.is_contiguous()
    _, hidden, width = down.values.shape
    out = (ids.new_zeros if has_gaps else ids.new_empty)((ids.numel(), hidden), dtype=down.dtype)
    inner = _launch(x, gate_up, gate_up.bias, activation, out.new_empty(len(out), 1, width), ids)
    _launch(Activations(inner[:, 0]), down, down.bias, None, out[:, None], ids, weights)
    return out
