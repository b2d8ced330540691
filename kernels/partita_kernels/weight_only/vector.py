"""GEMMs of a single token with 4-bit weights, as `gemm/vector.py` does them for wider ones.

A thread takes 32 adjacent codes of a row at a time. A masked code is read as a tiny float32, so it
needs no conversion, and the input is scaled up to match.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import activate, activate_gated
from partita_kernels.activation.reference import halves
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import Matrix, cdiv, next_power_of_2
from partita_kernels.weight_only.decoding import (
    CHUNK,
    RUN,
    Packed,
    describe,
    scale_values,
    tensors,
)
from partita_kernels.weight_only.layout import BITS, padded_inputs

MOST_THREADS = 128
ROWS = 8  # that a thread holds at once
INPUT_GAIN = tl.constexpr(2.0**88)


@dataclass(frozen=True)
class _Variant(Packed):
    n: int  # outputs a program
    threads: int  # along a row
    blocks: int  # of 32 codes for each of them
    outputs: int
    choices: int
    activation: str | None
    halves: int


def suits(weight: Matrix) -> bool:
    packing = weight.packing
    assert packing
    return BITS[packing.codes] == 4 and "input_groups" not in packing.extras


def is_slow(weight: Matrix) -> bool:
    """Long rows of FP4 take more arithmetic here than on the tensor cores."""
    assert weight.packing
    return weight.packing.codes == "fp4" and weight.packing.inputs > 2 * 32 * MOST_THREADS


# Threads are the first axis everywhere, which makes Triton lay a warp along a row.
@triton.jit
def _load_block(
    weights: tl.tuple, lines: tl.tensor, BLOCK: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Codes [V.threads, V.n, 4], and scales and zero points [V.threads, V.n, V.chunk_groups]."""
    lines = lines[None, :, None]
    threads = BLOCK * V.threads + tl.arange(0, V.threads)[:, None, None]
    inside = threads < V.padded // 32
    codes = weights[0].to(tl.pointer_type(tl.uint32)) + lines * (V.padded // 8)
    words = tl.load(codes + 4 * threads + tl.arange(0, 4)[None, None, :], inside, 0)
    if V.group == 0:
        groups = threads * 0
    elif V.group >= CHUNK:
        groups = threads // (V.group // 32)
    else:
        groups = threads // 2 * V.chunk_groups + tl.arange(0, V.chunk_groups)[None, None, :]
    scales = tl.load(weights[1] + lines * V.groups + groups, inside, 0)
    if V.has_zeros:
        return words, scales, tl.load(weights[2] + lines * V.groups + groups, inside, 0)
    else:
        return words, scales, scales


@triton.jit
def _load_run(x: tl.tensor, BLOCK: tl.constexpr, J: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """float32 [V.threads, 1, 8]: the inputs that meet nibble J of a thread's 16-bit words."""
    threads = BLOCK * V.threads + tl.arange(0, V.threads)[:, None, None]
    inputs = threads // 2 * CHUNK + RUN * J + threads % 2 * 8 + tl.arange(0, 8)[None, None, :]
    return tl.load(x + inputs, inputs < V.inputs, 0.0).to(tl.float32)


@triton.jit
def _add_run(
    sums: tl.tensor, words: tl.tensor, x: tl.tensor, J: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Adds codes times inputs, 2**61 times too small for int4 and 2**38 for FP4."""
    if V.codes == "int4":
        even, odd = words & (15 << 4 * J), words >> 16 & (15 << 4 * J)
        x *= INPUT_GAIN / 16**J
    else:
        # Multiplying makes two copies of a nibble: for the sign, and for the rest.
        nibbles = words >> 8 * (J // 2) & (0x000F000F << 4 * (J % 2))
        even = nibbles * (0x10400000 >> 4 * (J % 2)) & 0x81C00000
        odd = nibbles * (0x1040 >> 4 * (J % 2)) & 0x81C00000
        x *= INPUT_GAIN
    x_even, x_odd = tl.split(tl.reshape(x, (V.threads, 1, 4, 2)))
    sums = tl.fma(even.to(tl.float32, bitcast=True), x_even, sums)
    return tl.fma(odd.to(tl.float32, bitcast=True), x_odd, sums)


@triton.jit
def _multiply(block: tl.tuple, x: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """[V.threads, V.n]"""
    words, scales, zeros = block
    RUNS: tl.constexpr = 4 // V.chunk_groups
    groups = tl.arange(0, V.chunk_groups)[None, None, :]
    by_group = tl.zeros(scales.shape, tl.float32)
    inputs = tl.zeros((V.threads, 1, V.chunk_groups), tl.float32)
    for G in tl.static_range(V.chunk_groups):
        sums, run_inputs = tl.zeros(words.shape, tl.float32), tl.zeros(x[0].shape, tl.float32)
        for J in tl.static_range(G * RUNS, (G + 1) * RUNS):
            sums = _add_run(sums, words, x[J], J, V)
            run_inputs += x[J]
        by_group = tl.where(groups == G, tl.sum(sums, 2, keep_dims=True), by_group)
        inputs = tl.where(groups == G, tl.sum(run_inputs, 2, keep_dims=True), inputs)
    by_group *= 2.0**61 if V.codes == "int4" else 2.0**38
    if V.codes == "int4":
        by_group -= (zeros.to(tl.float32) if V.has_zeros else V.middle) * inputs
    return tl.sum(by_group * scale_values(scales, V), 2)


@triton.jit
def _finish(
    sums: tl.tensor, weights: tl.tuple, bias: tl.tensor, lines: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    result = tl.sum(sums, 0)
    if V.has_gains:
        result *= tl.load(weights[3] + lines)
    if bias is not None:
        result += tl.load(bias + lines)
    return result


# out[row] = x[row] @ w.T (+ bias, gated). With `ids`, a row is a pair, as in `moe/fused.py`.
#
# Grid: (cdiv(outputs, V.n), rows). All tensors are contiguous. A down GEMM reads `ids` at once:
# the gated one before it has waited for them.
@triton.jit
def _packed_vector(
    x: tl.tensor,
    weights: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    pair_weights: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GATED: tl.constexpr = V.halves == 2
    FIRST: tl.constexpr = V.activation is not None  # of an MLP's two GEMMs
    AWAITS_ROUTER: tl.constexpr = FIRST and ids is not None
    columns, row = tl.program_id(0) * V.n + tl.arange(0, V.n), tl.program_id(1)
    await_inputs(OVERLAP and AWAITS_ROUTER)
    expert = row * 0 if ids is None else tl.load(ids + row, cache_modifier=".cg")
    lines = tl.maximum(expert, 0).to(tl.int64) * (V.outputs * V.halves)
    lines += tl.minimum(columns, V.outputs - 1)
    block = _load_block(weights, lines, 0, V)
    if GATED:
        up_block = _load_block(weights, lines + V.outputs, 0, V)
    gain = 1.0 if pair_weights is None else tl.load(pair_weights + row, volatile=True)
    await_inputs(OVERLAP and not AWAITS_ROUTER)
    if expert < 0:
        return
    x += (row // V.choices if FIRST else row) * V.inputs
    sums = tl.zeros((V.threads, V.n), tl.float32)
    up_sums = sums
    for B in tl.static_range(V.blocks):
        if B > 0:
            block = _load_block(weights, lines, B, V)
            if GATED:
                up_block = _load_block(weights, lines + V.outputs, B, V)
        first = _load_run(x, B, 0, V), _load_run(x, B, 1, V)
        runs = first[0], first[1], _load_run(x, B, 2, V), _load_run(x, B, 3, V)
        sums += _multiply(block, runs, V)
        if GATED:
            up_sums += _multiply(up_block, runs, V)
    result = _finish(sums, weights, bias, lines, V)
    if GATED:
        up = _finish(up_sums, weights, bias, lines + V.outputs, V)
        result = activate_gated(result, up, V.activation)
    elif FIRST:
        result = activate(result, V.activation)
    tl.store(out + row * V.outputs + columns, result * gain, columns < V.outputs)


def _launch(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    ids: Tensor | None = None,
    pair_weights: Tensor | None = None,
) -> Tensor:
    assert weight.packing and x.is_contiguous()
    rows, outputs = out.shape
    pieces = padded_inputs(weight.packing) // 32
    threads = min(MOST_THREADS, next_power_of_2(pieces))
    n = ROWS // halves(activation) * max(1, 32 // threads)
    variant = _Variant(
        **describe(weight),
        n=n,
        threads=threads,
        blocks=cdiv(pieces, threads),
        outputs=outputs,
        choices=1 if ids is None else ids.shape[1],
        activation=activation,
        halves=halves(activation),
    )
    launch(
        _packed_vector,
        (cdiv(outputs, n), rows),
        *(x, tensors(weight), bias, out, ids, pair_weights, variant),
        num_warps=max(1, threads // 32),
    )
    return out


def vector_matmul(
    x: Tensor, weight: Matrix, bias: Tensor | None, activation: str | None, precise: bool
) -> Tensor:
    """[1, outputs], in float32 if `precise`."""
    outputs = len(weight.values) // halves(activation)
    out = x.new_empty(1, outputs, dtype=torch.float32 if precise else weight.dtype)
    return _launch(x, weight, bias, activation, out)


def expert_matmuls(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: str,
    has_gaps: bool,
) -> Tensor:
    """[pairs, hidden]. Each pair reads its expert by itself."""
    assert down.packing and ids.is_contiguous()
    out = (x.new_zeros if has_gaps else x.new_empty)((ids.numel(), down.values.shape[1]))
    inner = x.new_empty(len(out), down.packing.inputs)
    _launch(x, gate_up, gate_up.bias, activation, inner, ids)
    return _launch(inner, down, down.bias, None, out, ids, weights)
