"""A product with one small matrix for each head: into and out of MLA's latent space."""

import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import await_inputs, invariant, launch


# out[t, h] = x[t, h] @ w[h], for the first `count[0]` tokens; the others are left alone.
#
#   x [T, heads, K], w [heads, K, N], out [T, heads, N]; K and N are powers of two
#
# Grid: (heads * N / BLOCK_N, cdiv(T, BLOCK_M)). Weights load before the inputs are ready.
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
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(0) // (N // BLOCK_N)
    columns = tl.program_id(0) % (N // BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    channels = tl.arange(0, K)
    w += head * W_HEAD + channels[:, None] * W_K + columns * W_N
    if EARLY:
        weights = tl.load(w)
    await_inputs(OVERLAP)
    tokens = tl.load(count)
    if tl.program_id(1) * BLOCK_M < tokens:
        if not EARLY:
            weights = tl.load(w)
        rows = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        inputs = tl.load(x + rows * X_TOKEN + head * X_HEAD + channels[None, :], rows < tokens, 0.0)
        result = tl.dot(inputs, weights, input_precision="ieee")
        tl.store(out + (rows * HEADS + head) * N + columns, result, rows < tokens)


def per_head_product(x: Tensor, weight: Tensor, count: Tensor, mostly_live: bool) -> Tensor:
    tokens, heads, inputs = x.shape
    outputs = weight.shape[2]
    assert x.stride(2) == 1 and weight.shape[:2] == (heads, inputs)
    out = x.new_empty(tokens, heads, outputs)
    few = tokens <= 64 and not invariant()
    block_m = 16 if few or x.itemsize == 4 else 64
    block_n = min(outputs, max(16, (8192 if few else 32768) // inputs // x.itemsize * 2))
    grid = (heads * outputs // block_n, triton.cdiv(tokens, block_m))
    layout = (*x.stride()[:2], *weight.stride(), heads, inputs, outputs, block_m, block_n)
    launch(_per_head, grid, x, weight, out, count, *layout, mostly_live)
    return out
