"""A program takes some heads of one token through its window and then its entries."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.compressed_attention.lines import line_numbers, table_of
from partita_kernels.compressed_attention.reference import Lines
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch, padded_width, within
from partita_kernels.operands import cdiv


@dataclass(frozen=True)
class _Attention:
    heads: int
    block: int  # heads a program
    dim: int
    width: int  # `dim`, padded
    keys: int  # in a tile
    page: int
    window: int
    ratio: int
    top_k: int
    group: int  # lines that one choice stands for; if more than 1, the window is the unfinished one


@triton.jit
def _attend_lines(
    query: tl.tensor,
    state: tl.tuple,
    source: tl.tuple,
    chosen: tl.tensor,
    span: tl.tuple,
    RATIO: tl.constexpr,
    A: tl.constexpr,
) -> tl.tuple:
    """Add the lines in `span` to a running softmax, or those that `chosen` lists there."""
    total, row_max, row_sum = state
    cache, pages, scale = source
    begin, end = span
    lanes, channels = tl.arange(0, A.keys), tl.arange(0, A.width)[None, :]
    for start in range(begin, end, A.keys):
        indices = start + lanes
        live = indices < end
        if chosen is not None:
            indices = tl.load(chosen + indices // A.group, live, 0) * A.group + indices % A.group
        lines = line_numbers(pages, indices, live, RATIO, A.page)
        held = within(live[:, None], channels, A.dim)
        keys = tl.load(cache + lines[:, None] * A.dim + channels, held, 0.0)
        scores = tl.dot(query, keys.T, input_precision="ieee") * scale
        scores = tl.where(live[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        total = tl.dot(weights.to(keys.dtype), keys, total * decay[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    return total, row_max, row_sum


# As `reference.attend` or `attend_groups`. `queries` and `out` are [T, heads, dim] and `chosen`
# [T, top_k], all contiguous. `entries` and its table may be None, and so may `chosen` and `sinks`.
# Grid: (T * cdiv(heads, block),). A token's programs are adjacent, since they read the same lines.
@triton.jit(do_not_specialize=["recent_stride", "entry_stride"])
def _attend_compressed(
    queries: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    recent: tl.tensor,
    recent_table: tl.tensor,
    recent_stride: tl.tensor,
    entries: tl.tensor,
    entry_table: tl.tensor,
    entry_stride: tl.tensor,
    scale: tl.tensor,
    A: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    BLOCKS: tl.constexpr = (A.heads + A.block - 1) // A.block
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % BLOCKS * A.block + tl.arange(0, A.block)
    channels = tl.arange(0, A.width)[None, :]
    places = (token * A.heads + heads[:, None]) * A.dim + channels
    inside = within(heads[:, None] < A.heads, channels, A.dim)
    query = tl.load(queries + places, inside, 0.0)
    row, length = tl.load(rows + token).to(tl.int64), tl.load(positions + token) + 1
    if sinks is None:  # the first tile then scales it to zero
        sink = tl.full((A.block,), float("-inf"), tl.float32)
    else:
        sink = tl.load(sinks + heads, heads < A.heads, 0.0)
    state = tl.zeros((A.block, A.width), tl.float32), sink, tl.full((A.block,), 1.0, tl.float32)
    first = length - length % A.group if A.group > 1 else tl.maximum(length - A.window, 0)
    source = recent, recent_table + row * recent_stride, scale
    state = _attend_lines(query, state, source, None, (first, length), 1, A)
    if entries is not None:
        count = length // A.ratio
        if chosen is not None:
            chosen += token * A.top_k
            count = tl.minimum(count // A.group, A.top_k) * A.group
        older = entries, entry_table + row * entry_stride, scale
        state = _attend_lines(query, state, older, chosen, (0, count), A.ratio, A)
    total, _, row_sum = state
    tl.store(out + places, total / row_sum[:, None], inside)


def _tiles(heads: int, itemsize: int) -> tuple[int, int, int]:
    """The heads of a program, the keys in a tile, and the stages."""
    if itemsize == 4:  # no tensor cores
        return 16, 16, 1
    large = current_gpu().large_shared_memory
    return (32 if heads > 16 and large else 16), 32, (3 if large else 2)


def attend(
    queries: Tensor,
    recent: Lines,
    entries: Lines | None,
    chosen: Tensor | None,
    sinks: Tensor,
    *,
    window: int,
    scale: float,
) -> Tensor:
    return _attend(queries, (recent, entries), chosen, sinks, scale, window=window, group=1)


def attend_groups(
    queries: Tensor, lines: Lines, chosen: Tensor, *, group: int, scale: float
) -> Tensor:
    assert group > 1
    return _attend(queries, (lines, lines), chosen, None, scale, window=0, group=group)


def _attend(
    queries: Tensor,
    sources: tuple[Lines, Lines | None],
    chosen: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    *,
    window: int,
    group: int,
) -> Tensor:
    recent, entries = sources
    assert queries.is_contiguous() and (chosen is None or chosen.is_contiguous())
    (tokens, heads, dim), lookup = queries.shape, recent.lookup
    block, keys, stages = _tiles(heads, queries.itemsize)
    variant = _Attention(
        heads=heads,
        block=block,
        dim=dim,
        width=padded_width(dim),
        keys=keys,
        page=lookup.page_size,
        window=window,
        group=group,
        ratio=entries.ratio if entries else 0,
        top_k=0 if chosen is None else chosen.shape[1],
    )
    out = torch.empty_like(queries)
    launch(
        _attend_compressed,
        (tokens * cdiv(heads, block),),
        *(queries, out, sinks, lookup.rows, lookup.positions, chosen),
        *table_of(recent),
        *(table_of(entries) if entries else (None, None, 0)),
        float(scale),
        variant,
        num_warps=8 if block * variant.width > 8192 else 4,
        num_stages=stages,
    )
    return out
