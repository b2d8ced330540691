"""A kernel for Hopper only, where torch's own leaves the tensor cores half idle."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.gpu import current_gpu
from partita_kernels.launch import launch
from partita_kernels.operands import cdiv
from partita_kernels.packed_attention import reference
from partita_kernels.packed_attention.reference import Packing

ROWS, KEYS = tl.constexpr(64), tl.constexpr(32)  # small, since sequences are short and ragged


@dataclass(frozen=True)
class _Variant:
    heads: int
    dim: int
    stride: int


@triton.jit
def _load(head: tl.tensor, lines: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tensor:
    pointers = head + lines[:, None].to(tl.int64) * V.stride + tl.arange(0, V.dim)[None, :]
    return tl.load(pointers) if end is None else tl.load(pointers, lines[:, None] < end, 0.0)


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
    first, column = begin + tl.program_id(0) * ROWS, tl.program_id(1) * V.dim
    if first >= end:
        return
    keys, values = keys + column, values + column
    rows, lanes = first + tl.arange(0, ROWS), tl.arange(0, KEYS)
    # The ragged tile comes first, so that the loop needs no mask.
    last = begin + (end - begin - 1) // KEYS * KEYS
    q = _load(queries + column, rows, end, V)
    k, v = _load(keys, last + lanes, end, V), _load(values, last + lanes, end, V)
    scores = tl.where((last + lanes < end)[None, :], tl.dot(q, k.T), -float("inf"))
    row_max = tl.max(scores, 1) * scale
    weights = tl.exp2(scores * scale - row_max[:, None])
    row_sum, total = tl.sum(weights, 1), tl.dot(weights.to(q.dtype), v)
    for start in range(begin, last, KEYS):
        scores = tl.dot(q, _load(keys, start + lanes, None, V).T)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        v = _load(values, start + lanes, None, V)
        total = tl.dot(weights.to(q.dtype), v, total * decay[:, None])
    places = rows[:, None].to(tl.int64) * (V.heads * V.dim) + column + tl.arange(0, V.dim)[None, :]
    tl.store(out + places, total * (1.0 / row_sum)[:, None], rows[:, None] < end)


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
    narrow = queries.itemsize == 2 and dim in (32, 64)
    if reach is not None or not (narrow and alike and current_gpu().sm == 90):
        return reference.attend(queries, keys, values, packing, scale, reach)
    out = queries.new_empty(queries.shape)
    launch(
        _packed_flash,
        (cdiv(max(packing.lengths), ROWS.value), heads, len(packing.lengths)),
        *(queries, keys, values, out, packing.bounds, scale * math.log2(math.e)),
        _Variant(heads, dim, queries.stride(0)),
        overlaps=False,  # its neighbours are torch's kernels
        num_stages=3,
    )
    return out
