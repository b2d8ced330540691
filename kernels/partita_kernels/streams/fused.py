"""Three kernels a block: the gates' logits, the block's input, and the new streams."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import await_inputs, few_rows, launch, padded_width
from partita_kernels.operands import cdiv, next_power_of_2
from partita_kernels.streams.low_rank import activate, mix, norm_streams
from partita_kernels.streams.reference import Mixing

__all__ = ["activate", "mix", "norm_streams", "read", "write"]

# Of `_stream_logits`, for few tokens and for many: a tile's two sizes, and a program's channels.
FEW, MANY = (16, 128, 256), (64, 64, 2048)
COLUMNS = 1024  # of one stream, in a program of the other two


@dataclass(frozen=True)
class _Streams:
    count: int
    block: int  # `count`, padded
    hidden: int
    columns: int


@dataclass(frozen=True)
class _Gates(_Streams):
    logits: int
    lanes: int  # `logits` and one more, padded
    tokens: int
    channels: int
    span: int
    precision: str
    splits: int
    split_block: int  # `splits`, padded
    norm_eps: float
    eps: float
    rounds: int
    magnitude: float


# sums[t, s] = split s of streams[t] @ weight.T, and in the lane after those, of its squares.
#
#   streams [T, count * hidden], weight [logits, count * hidden], sums [T, splits, lanes]
#
# Grid: (cdiv(T, tokens), splits). All are contiguous, and all but `streams` are float32.
@triton.jit(do_not_specialize=["tokens"])
def _stream_logits(
    streams: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = G.count * G.hidden
    rows = (tl.program_id(0) * G.tokens + tl.arange(0, G.tokens)).to(tl.int64)[:, None]
    split, lanes = tl.program_id(1), tl.arange(0, G.lanes)
    total = tl.zeros((G.tokens, G.lanes), tl.float32)
    squares = tl.zeros((G.tokens, G.channels), tl.float32)
    for start in range(0, G.span, G.channels):
        channels = split * G.span + start + tl.arange(0, G.channels)[None, :]
        inside = channels < WIDTH
        x = tl.load(streams + rows * WIDTH + channels, inside & (rows < tokens), 0.0).to(tl.float32)
        held = inside & (lanes[:, None] < G.logits)
        w = tl.load(weight + lanes[:, None] * WIDTH + channels, held, 0.0)
        total = tl.dot(x, w.T, total, input_precision=G.precision)
        squares += x * x
    total = tl.where(lanes[None, :] == G.logits, tl.sum(squares, 1)[:, None], total)
    tl.store(sums + (rows * G.splits + split) * G.lanes + lanes[None, :], total, rows < tokens)


@triton.jit
def _summed(sums: tl.tensor, lanes: tl.tensor, mask: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Some of a token's lanes, over all splits."""
    splits = tl.arange(0, G.split_block)[:, None]
    held = (splits < G.splits) & mask[None, :]
    return tl.sum(tl.load(sums + splits * G.lanes + lanes[None, :], held, 0.0), 0)


@triton.jit
def _logits_at(
    token: tl.tuple, KIND: tl.constexpr, places: tl.tensor, mask: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    sums, inverse, bias, scales = token
    lanes = KIND * G.count + places
    scaled = _summed(sums, lanes, mask, G) * inverse * tl.load(scales + KIND)
    return scaled + tl.load(bias + lanes, mask, 0.0)


@triton.jit
def _store_gates(token: tl.tuple, gates: tl.tensor, G: tl.constexpr) -> None:
    each = tl.arange(0, G.block)
    writing = 2 * tl.sigmoid(_logits_at(token, 1, each, each < G.count, G))
    tl.store(gates + each, writing, each < G.count)
    flat = tl.arange(0, G.block * G.block)
    old, new = flat // G.block, flat % G.block
    logits = _logits_at(token, 2, old * G.count + new, (old < G.count) & (new < G.count), G)
    olds, news = each[:, None], each[None, :]
    logits = tl.where(news < G.count, tl.reshape(logits, (G.block, G.block)), float("-inf"))
    matrix = tl.exp(logits - tl.max(logits, 1)[:, None])
    exists = (olds < G.count) & (news < G.count)
    matrix = tl.where(exists, matrix / tl.sum(matrix, 1)[:, None] + G.eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + G.eps
    for _ in range(G.rounds - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + G.eps
        matrix /= tl.sum(matrix, 0)[None, :] + G.eps
    tl.store(gates + (1 + olds) * G.count + news, matrix, exists)


# As `reference.read`, from the `sums` above. `gates` may be None.
# Grid: (T, cdiv(hidden, columns) + 1 with gates): the last program of a token makes those.
@triton.jit
def _read_streams(
    streams: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * G.columns
    each = tl.arange(0, G.block)
    sums += row * G.splits * G.lanes
    splits = tl.arange(0, G.split_block)
    squares = tl.sum(tl.load(sums + splits * G.lanes + G.logits, splits < G.splits, 0.0))
    token = sums, tl.rsqrt(squares / (G.count * G.hidden) + G.norm_eps), bias, scales
    if first < G.hidden:
        columns = first + tl.arange(0, G.columns)
        reading = tl.sigmoid(_logits_at(token, 0, each, each < G.count, G)) + G.eps
        held = (each[:, None] < G.count) & (columns[None, :] < G.hidden)
        lines = streams + (row * G.count + each[:, None]) * G.hidden
        x = tl.load(lines + columns[None, :], held, 0.0).to(tl.float32)
        mixed = tl.sum(x * reading[:, None], 0)
        tl.store(out + row * G.hidden + columns, mixed, columns < G.hidden)
    elif G.magnitude != 0:
        writing = G.magnitude * tl.sigmoid(_logits_at(token, 1, each, each < G.count, G))
        tl.store(gates + row * G.count + each, writing + G.eps, each < G.count)
    elif gates is not None:
        _store_gates(token, gates + row * (1 + G.count) * G.count, G)


# As `reference.write`. All are contiguous, and `out` is not `streams`.
# Grid: (T, cdiv(hidden, columns)).
@triton.jit(do_not_specialize=["count"])
def _write_streams(
    streams: tl.tensor,
    partials: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    MIXES: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, S.block)[:, None]
    columns = tl.program_id(1) * S.columns + tl.arange(0, S.columns)[None, :]
    inside, exists = columns < S.hidden, each < S.count
    branch = tl.zeros((1, S.columns), tl.float32)
    for part in range(count):
        own = partials + (row * count + part) * S.hidden
        branch += tl.load(own + columns, inside, 0.0).to(tl.float32)
    gates += row * (1 + S.count * MIXES) * S.count + each
    total = tl.load(gates, exists, 0.0) * branch
    places = (row * S.count + each) * S.hidden + columns
    if MIXES:
        for old in tl.static_range(S.count):
            stream = tl.load(streams + (row * S.count + old) * S.hidden + columns, inside, 0.0)
            total += tl.load(gates + (1 + old) * S.count, exists, 0.0) * stream.to(tl.float32)
    else:
        total += tl.load(streams + places, exists & inside, 0.0).to(tl.float32)
    tl.store(out + places, total, exists & inside)


def _sizes(streams: Tensor) -> _Streams:
    _, count, hidden = streams.shape
    columns = min(COLUMNS, padded_width(hidden))
    return _Streams(count, next_power_of_2(count), hidden, columns)


def read(
    streams: Tensor, weight: Tensor, bias: Tensor, scales: Tensor, mixing: Mixing
) -> tuple[Tensor, ...]:
    assert streams.is_contiguous() and weight.is_contiguous()
    tokens, count, hidden = streams.shape
    rows, channels, span = FEW if few_rows(tokens) else MANY
    splits = cdiv(count * hidden, span)
    variant = _Gates(
        **vars(_sizes(streams)),
        **vars(mixing),
        logits=len(weight),
        lanes=padded_width(len(weight) + 1),
        tokens=rows,
        channels=channels,
        span=span,
        precision="ieee" if streams.itemsize == 4 else "tf32x3",  # as exact, on the tensor cores
        splits=splits,
        split_block=next_power_of_2(splits),
    )
    sums, out = weight.new_empty(tokens, splits, variant.lanes), streams.new_empty(tokens, hidden)
    gates = None
    if mixing.rounds or mixing.magnitude:
        gates = weight.new_empty(tokens, 1 + count if mixing.rounds else 1, count)
    tensors = (streams, weight, sums)
    launch(_stream_logits, (cdiv(tokens, rows), splits), *tensors, tokens, variant, num_stages=2)
    grid = (tokens, cdiv(hidden, variant.columns) + (gates is not None))
    launch(_read_streams, grid, streams, sums, bias, scales, out, gates, variant)
    return (out,) if gates is None else (out, gates)


def write(streams: Tensor, partials: Tensor, gates: Tensor) -> Tensor:
    assert streams.is_contiguous() and partials.is_contiguous()
    out, sizes = torch.empty_like(streams), _sizes(streams)
    grid = (len(streams), cdiv(sizes.hidden, sizes.columns))
    mixes = int(gates.shape[1] > 1)
    launch(_write_streams, grid, streams, partials, gates, out, partials.shape[1], mixes, sizes)
    return out
