import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from partita_kernels.launch import launch
from partita_kernels.packed_attention import reference
from partita_kernels.packed_attention.reference import Packing

TILES = (64, 64, 4, 2, 1, None)


@dataclass(frozen=True)
class _Variant:
    rows: int
    keys: int
    heads: int
    dim: int
    stride: int
    tma: bool


@triton.jit
def _load(
    source: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    if V.tma:
        return source.load([first, column])
    else:
        lines = first + tl.arange(0, N)[:, None]
        pointers = source + lines.to(tl.int64) * V.stride + column + tl.arange(0, V.dim)[None, :]
        return tl.load(pointers) if end is None else tl.load(pointers, lines < end, 0.0)


# As `reference.attend`. `out` is contiguous. Grid: (tiles of the longest, heads, sequences).
@triton.jit
def _packed_flash(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin, end = tl.load(bounds + tl.program_id(2)), tl.load(bounds + tl.program_id(2) + 1)
    first, column = begin + tl.program_id(0) * V.rows, tl.program_id(1) * V.dim
    if first >= end:
        return
    # The ragged tile comes first, so that the loop needs no mask.
    last = begin + (end - begin - 1) // V.keys * V.keys
    q = _load(queries, first, column, end, V.rows, V)
    k, v = _load(keys, last, column, end, V.keys, V), _load(values, last, column, end, V.keys, V)
    inside = last + tl.arange(0, V.keys) < end
    scores = tl.where(inside[None, :], tl.dot(q, k.T), -float("inf"))
    row_max = tl.max(scores, 1) * scale
    weights = tl.exp2(scores * scale - row_max[:, None])
    if V.tma:
        v = tl.where(inside[:, None], v, 0.0)  # the next sequence may hold NaN
    row_sum, total = tl.sum(weights, 1), tl.dot(weights.to(q.dtype), v)
    for start in range(begin, last, V.keys):
        scores = tl.dot(q, _load(keys, start, column, None, V.keys, V).T)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        v = _load(values, start, column, None, V.keys, V)
        total = tl.dot(weights.to(q.dtype), v, total * decay[:, None])
    rows = first + tl.arange(0, V.rows)[:, None]
    places = rows.to(tl.int64) * (V.heads * V.dim) + column + tl.arange(0, V.dim)[None, :]
    tl.store(out + places, total * (1.0 / row_sum)[:, None], rows < end)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    scale: float,
    reach: int | None = None,
) -> Tensor:
    _, heads, dim = queries.shape
    alike = queries.stride() == keys.stride() == values.stride() and queries.stride(1) == dim
    if reach is not None or queries.itemsize != 2 or dim not in (32, 64) or not alike:
        return reference.attend(queries, keys, values, packing, scale, reach)
    rows, n, warps, stages, tma, regs = TILES
    out = queries.new_empty(queries.shape)
    operands = [queries, keys, values]
    if tma:
        operands = [
            TensorDescriptor.from_tensor(x.flatten(1), [m, dim])
            for x, m in zip(operands, (rows, n, n))
        ]
    launch(
        _packed_flash,
        (triton.cdiv(max(packing.lengths), rows), heads, len(packing.lengths)),
        *(*operands, out, packing.bounds, scale * math.log2(math.e)),
        _Variant(rows, n, heads, dim, queries.stride(0), bool(tma)),
        overlaps=False,
        num_warps=warps,
        num_stages=stages,
        maxnreg=regs,
    )
    return out
