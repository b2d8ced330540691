"""A small fp8_block matrix times a few tokens, where a loop of tiles would mostly wait.

The whole matrix fits in the GPU's shared memory. Each program asks for its part while the kernel
before it still runs, so only the tokens are left to wait for.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.gemm.choice import RESIDENT_ROWS
from partita_kernels.gemm.hopper.units import BLOCK, FLAT
from partita_kernels.gluon import barriers, describe, thread_barrier, tma_load
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_cycles, await_inputs, clock, launch
from partita_kernels.operands import GROUP, Activations, Matrix

ROWS = gl.constexpr(RESIDENT_ROWS)
PAIR = gl.constexpr(2)  # blocks that arrive and are multiplied together
TOKEN_BYTES = 80 << 10  # of shared memory, beside the weights


@dataclass(frozen=True)
class _Variant:
    tokens: int  # padded
    outputs: int
    splits: int
    depth: int  # blocks of inputs in a program
    padded_depth: int
    slots: int  # blocks of tokens that it holds at once


@gluon.jit
def _copy_pair(
    source: gl.tensor,
    row: gl.tensor,
    tiles: gl.tensor,
    full: gl.tensor,
    FIRST: gl.constexpr,
    V: gl.constexpr,
) -> None:
    arrived = full.index(FIRST // PAIR)
    mbarrier.expect(arrived, PAIR * tiles.shape[1] * BLOCK)
    for block in gl.static_range(FIRST, FIRST + PAIR):
        corner = [row, (gl.program_id(1) * V.depth + block) * BLOCK]
        tma_load(source, corner, arrived, tiles.index(block % tiles.shape[0]))


@gluon.jit
def _start_block(
    weights: gl.tensor, codes: gl.tensor, block: gl.tensor, like: gl.tensor
) -> gl.tensor:
    operands = weights.index(block), codes.index(block % codes.shape[0]).permute((1, 0))
    return warpgroup_mma(*operands, gl.zeros_like(like), use_acc=False, is_async=True)


# out[t, s] = the part of x[t] @ w.T that falls in split s. Grid: (outputs / ROWS, splits).
@gluon.jit(do_not_specialize=["tokens"])
def _resident(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    block_cycles: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.tokens, 32])
    GROUPS: gl.constexpr = V.depth * V.splits
    start, row, split = clock(), gl.program_id(0) * ROWS, gl.program_id(1)
    weights = gl.allocate_shared_memory(w.dtype, [V.depth, ROWS, BLOCK], w.layout)
    codes = gl.allocate_shared_memory(x.dtype, [V.slots, V.tokens, BLOCK], x.layout)
    full = barriers(V.depth // PAIR, 2)
    places = gl.arange(0, V.padded_depth * V.tokens, gl.BlockedLayout([1], [32], [4], [0]))
    blocks, owners = split * V.depth + places // V.tokens, places % V.tokens
    inside = (places < V.depth * V.tokens) & (owners < tokens)
    # A plain load would be moved past the wait.
    by_block = gl.load(w_scales + row // BLOCK * GROUPS + blocks, inside, 0.0, volatile=True)
    for first in gl.static_range(0, V.depth, PAIR):
        await_cycles(start, first * block_cycles)  # at the memory's pace, as in `vector.py`
        _copy_pair(w, row, weights, full, first, V)
    await_inputs(OVERLAP)
    by_token = gl.load(x_scales + owners * GROUPS + blocks, inside, 0.0)
    for first in gl.static_range(0, V.slots, PAIR):
        _copy_pair(x, 0, codes, full, first, V)
    scales = gl.allocate_shared_memory(gl.float32, places.shape, FLAT, by_block * by_token)

    total = gl.zeros([ROWS, V.tokens], gl.float32, SUMS)
    for first in gl.static_range(0, V.depth, PAIR):
        mbarrier.wait(full.index(first // PAIR), 0)
        started = (
            _start_block(weights, codes, first, total),
            _start_block(weights, codes, first + 1, total),
        )
        for at in gl.static_range(PAIR):
            scale = scales.slice((first + at) * V.tokens, V.tokens).load(gl.SliceLayout(0, SUMS))
            total += warpgroup_mma_wait(PAIR - 1 - at, deps=[started[at]]) * scale[None, :]
        if first + V.slots < V.depth:
            thread_barrier()
            _copy_pair(x, 0, codes, full, first + V.slots, V)

    columns = row + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))[:, None]
    lines = gl.arange(0, V.tokens, gl.SliceLayout(0, SUMS))[None, :]
    gl.store(out + (lines * V.splits + split) * V.outputs + columns, total, lines < tokens)


def resident_matmul(x: Activations, weight: Matrix, splits: int) -> Tensor:
    """[tokens, splits, outputs], in float32 if split."""
    codes, (outputs, inputs) = x.operand("fp8_group"), weight.values.shape
    assert x.scales is not None and x.scales.is_contiguous()
    tokens, depth = max(8, triton.next_power_of_2(len(codes))), inputs // GROUP // splits
    dtype = torch.float32 if splits > 1 else weight.dtype
    out = codes.new_empty(len(codes), splits, outputs, dtype=dtype)
    slots = min(depth, TOKEN_BYTES // (tokens * GROUP))
    launch(
        _resident,
        (outputs // RESIDENT_ROWS, splits),
        *(describe(codes, [tokens, GROUP]), x.scales),
        *(describe(weight.values, [RESIDENT_ROWS, GROUP]), weight.scales),
        *(out, len(codes), weight.values.nbytes / depth / current_gpu().bytes_a_cycle),
        _Variant(tokens, outputs, splits, depth, triton.next_power_of_2(depth), slots),
        num_warps=4,
    )
    return out
