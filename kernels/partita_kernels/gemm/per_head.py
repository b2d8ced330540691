"""A GEMM with one small matrix for each head: into and out of MLA's latent space."""

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.gpu import current_gpu
from partita_kernels.launch import (
    await_inputs,
    invariant,
    launch,
    padded_width,
    starts_next_early,
    within,
)
from partita_kernels.operands import cdiv


# out[t, h] = x[t, h] @ w[h], for the first `count[0]` tokens; the others are left alone.
#
#   x [T, heads, K], w [heads, K, N], out [T, heads, N]
#
# Grid: (heads * cdiv(N, BLOCK_N), cdiv(T, BLOCK_M)). Weights load before the inputs are ready.
@triton.jit
def _per_head(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    W_HEAD: tl.constexpr,
    W_K: tl.constexpr,
    W_N: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRELOAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head = tl.program_id(0) // BLOCKS
    columns = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    channels = tl.arange(0, BLOCK_K)
    w += head * W_HEAD + channels[:, None] * W_K + columns * W_N
    WHOLE: tl.constexpr = K == BLOCK_K and N % BLOCK_N == 0
    held = (channels[:, None] < K) & (columns < N)
    if PRELOAD:
        weights = tl.load(w) if WHOLE else tl.load(w, held, 0.0)
    await_inputs(OVERLAP, EARLY)
    tokens = tl.load(count)
    if tl.program_id(1) * BLOCK_M < tokens:
        if not PRELOAD:
            weights = tl.load(w) if WHOLE else tl.load(w, held, 0.0)
        rows = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        live = within(rows < tokens, channels[None, :], K)
        inputs = tl.load(x + rows * X_TOKEN + head * X_HEAD + channels[None, :], live, 0.0)
        result = tl.dot(inputs, weights, input_precision="ieee")
        stored = rows < tokens if WHOLE else (rows < tokens) & (columns < N)
        tl.store(out + (rows * HEADS + head) * N + columns, result, stored)


def per_head_matmul(x: Tensor, weight: Tensor, count: Tensor, mostly_live: bool) -> Tensor:
    tokens, heads, inputs = x.shape
    outputs = weight.shape[2]
    assert x.stride(2) == 1 and weight.shape[:2] == (heads, inputs)
    out = x.new_empty(tokens, heads, outputs)
    few = tokens <= 64 and not invariant()
    block_m, block_k = 16 if few or x.itemsize == 4 else 64, padded_width(inputs)
    block_n = max(16, (8192 if few else 32768) // block_k // x.itemsize * 2)
    block_n = min(padded_width(outputs), block_n)
    while (block_m + block_n) * block_k * x.itemsize > current_gpu().shared_bytes - 4096:
        block_m, block_n = max(16, block_m // 2), max(16, block_n // 2)
    grid = (heads * cdiv(outputs, block_n), cdiv(tokens, block_m))
    layout = (*x.stride()[:2], *weight.stride(), heads, inputs, outputs, block_m, block_n, block_k)
    launch(
        _per_head,
        grid,
        x,
        weight,
        out,
        count,
        *layout,
        mostly_live,
        starts_next_early(tokens),
    )
    return out
