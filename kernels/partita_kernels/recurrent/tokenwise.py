"""The recurrence one token at a time. Reading and writing the state is all that takes time."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import sigmoid
from partita_kernels.launch import await_inputs, launch, padded_width
from partita_kernels.operands import cdiv
from partita_kernels.recurrent import interface
from partita_kernels.recurrent.interface import Decay, States, Tokens
from partita_kernels.recurrent.paging import PLACE, load_entry, locate, paging_of, place_of

L2_EPS = tl.constexpr(interface.L2_EPS)
TILE_VALUES = 2048  # of the state, in the registers of one warp
MOST_PROGRAMS = 8192  # starting more would take long where most entries are padding


@dataclass(frozen=True)
class Heads:
    """What the recurrence's kernels are compiled for."""

    heads: int
    sharing: int  # heads to a key head
    key_dim: int
    key_width: int  # padded
    value_dim: int
    value_block: int  # rows of the state in a program
    value_blocks: int
    stride: int  # of the rows of queries, keys and values
    step_stride: int
    planes: int
    plane_width: int
    block_pages: int
    whole_tiles: bool


def heads_of(x: Tokens, states: States, most_rows: int) -> dict[str, Any]:
    heads, value_dim, key_dim = states.shape
    assert x.queries.stride() == x.keys.stride() == x.values.stride() and x.keys.stride(1) == 1
    assert x.steps.stride(1) == 1 and (x.betas is None or x.betas.stride() == x.steps.stride())
    block = min(padded_width(value_dim), most_rows)
    return {
        "heads": heads,
        "sharing": heads * key_dim // x.keys.shape[1],
        "key_dim": key_dim,
        "key_width": padded_width(key_dim),
        "value_dim": value_dim,
        "value_block": block,
        "value_blocks": cdiv(value_dim, block),
        "stride": x.keys.stride(0),
        "step_stride": x.steps.stride(0),
    } | paging_of(states, block * key_dim, value_dim * key_dim)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(tl.minimum(x, 20.0))))


@triton.jit
def state_tile(
    place: tl.tuple, row: tl.tensor, head: tl.tensor, first: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Pointers to [value_block, key_width] of a head's state from its row `first`, and a mask."""
    rows, columns = tl.arange(0, V.value_block)[:, None], tl.arange(0, V.key_width)[None, :]
    inside = (first + rows < V.value_dim) & (columns < V.key_dim)
    start = (head * V.value_dim + first) * V.key_dim
    return locate(place, row, start, rows * V.key_dim + columns, inside, V), inside


@triton.jit
def _scan_entry(
    entry: tl.tuple, tensors: tl.tuple, place: tl.tuple, V: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    row, first, count, kept = entry
    queries, keys, values, steps, betas, log_rates, step_bias, skip, out = tensors
    tile = tl.program_id(0)
    head, first_row = tile // V.value_blocks, tile % V.value_blocks * V.value_block
    stored, inside = state_tile(place, row, head, first_row, V)
    state = tl.load(stored, inside, 0.0).to(tl.float32)
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    columns, rows = tl.arange(0, V.key_width)[None, :], first_row + tl.arange(0, V.value_block)
    key_at, value_at = head // V.sharing * V.key_dim + columns, head * V.value_dim + rows
    await_inputs(OVERLAP)
    for index in range(count):
        token = first + index
        q = tl.load(queries + token * V.stride + key_at, columns < V.key_dim, 0.0).to(tl.float32)
        k = tl.load(keys + token * V.stride + key_at, columns < V.key_dim, 0.0).to(tl.float32)
        v = tl.load(values + token * V.stride + value_at, rows < V.value_dim, 0.0).to(tl.float32)
        step = softplus(tl.load(steps + token * V.step_stride + head).to(tl.float32) + bias)
        state *= tl.exp(-rate * step)
        if betas is None:
            written = step * v
        else:
            beta = sigmoid(tl.load(betas + token * V.step_stride + head).to(tl.float32))
            q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + L2_EPS) * V.key_dim)
            k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + L2_EPS)
            written = beta * (v - tl.sum(state * k, 1))
        state += written[:, None] * k
        result = tl.sum(state * q, 1)
        if skip is not None:
            result += tl.load(skip + head) * v
        tl.store(out + token * (V.heads * V.value_dim) + value_at, result, rows < V.value_dim)
        state = state.to(stored.dtype.element_ty).to(tl.float32)
    if kept > 0:
        tl.store(stored, state, inside)


# As `reference.scan`, for one list of `Work`.
#
# Grid: (heads * value_blocks, any). The state is read before `await_inputs`, so no recent kernel
# may write it. A token's result does not depend on where its step began.
@triton.jit(do_not_specialize=["length", *PLACE])
def _scan_tokens(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    length: tl.tensor,
    slab: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    first_plane: tl.tensor,
    offset: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tensors = (queries, keys, values, steps, betas, log_rates, step_bias, skip, out)
    for index in tl.range(tl.program_id(1), length, tl.num_programs(1), disable_licm=True):
        entry = load_entry(entries, index)
        if entry[2] > 0:
            _scan_entry(entry, tensors, (slab, table, pages, first_plane, offset), V, OVERLAP)
    await_inputs(OVERLAP)


def scan_tokens(x: Tokens, decay: Decay, states: States, entries: Tensor, out: Tensor) -> None:
    variant = Heads(**heads_of(x, states, max(1, TILE_VALUES // padded_width(states.shape[2]))))
    tiles = variant.heads * variant.value_blocks
    grid = (tiles, min(len(entries), cdiv(MOST_PROGRAMS, tiles)))
    lists = (entries, len(entries), *place_of(states))
    launch(
        _scan_tokens,
        grid,
        *x,
        *decay,
        out,
        *lists,
        variant,
        num_warps=1,
        num_stages=1,
    )
