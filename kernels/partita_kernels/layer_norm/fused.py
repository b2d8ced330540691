import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import launch, warps_for
from partita_kernels.operands import next_power_of_2


# out = LayerNorm(residual + branch), in float32. With KEEP_SUM, the residual becomes that sum.
#
#   residual, branch, out  [T, WIDTH]  contiguous; `branch` may be None
#   weight, bias           [WIDTH]     `bias` may be None
#
# Grid: (T,). One program holds a whole row.
@triton.jit
def _add_layer_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    KEEP_SUM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, C)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if branch is not None:
        total += tl.load(branch + places, inside, 0.0).to(tl.float32)
        if KEEP_SUM:
            tl.store(residual + places, total, inside)
    centered = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered) / WIDTH + eps)
    normed *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        normed += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + places, normed, inside)


def add_layer_norm(
    residual: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    keep_sum: bool = False,
) -> Tensor:
    assert residual.is_contiguous() and (branch is None or branch.is_contiguous())
    (tokens, width), out = residual.shape, torch.empty_like(residual)
    columns = next_power_of_2(width)
    arguments = (residual, branch, weight, bias, out, float(eps), width, columns, keep_sum)
    # Its neighbours are torch's kernels, which do not overlap with it.
    launch(_add_layer_norm, (tokens,), *arguments, overlaps=False, num_warps=warps_for(columns))
    return out
