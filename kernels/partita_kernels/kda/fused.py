"""Prefills, like decodes, go one token at a time, with the state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import sigmoid
from partita_kernels.launch import await_inputs, launch, padded_width
from partita_kernels.operands import cdiv
from partita_kernels.recurrent.interface import Decay, States, Tokens, Work
from partita_kernels.recurrent.paging import PLACE, load_entry, place_of
from partita_kernels.recurrent.tokenwise import L2_EPS, Heads, heads_of, state_tile

TILE_VALUES = 2048  # in one program


# As `reference.scan`, for one list of `Work`. Every head has its own keys.
# Grid: (entries * heads * value_blocks,).
@triton.jit(do_not_specialize=PLACE)
def _scan_channels(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    floor: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    slab: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    first_plane: tl.tensor,
    offset: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program = tl.program_id(0)
    head, first_row = program // V.value_blocks % V.heads, program % V.value_blocks * V.value_block
    row, first, count, kept = load_entry(entries, program // (V.value_blocks * V.heads))
    if count == 0:
        return
    stored, inside = state_tile((slab, table, pages, first_plane, offset), row, head, first_row, V)
    state = tl.load(stored, inside, 0.0).to(tl.float32)
    columns, rows = tl.arange(0, V.key_width)[None, :], first_row + tl.arange(0, V.value_block)
    key_at, is_key = head * V.key_dim + columns, columns < V.key_dim
    value_at, is_value = head * V.value_dim + rows, rows < V.value_dim
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + key_at, is_key, 0.0)
    for index in range(count):
        token = first + index
        q = tl.load(queries + token * V.stride + key_at, is_key, 0.0).to(tl.float32)
        k = tl.load(keys + token * V.stride + key_at, is_key, 0.0).to(tl.float32)
        v = tl.load(values + token * V.stride + value_at, is_value, 0.0).to(tl.float32)
        step = tl.load(steps + token * V.step_stride + key_at, is_key, 0.0).to(tl.float32)
        beta = sigmoid(tl.load(betas + token * V.step_stride + head).to(tl.float32))
        q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + L2_EPS) * V.key_dim)
        k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + L2_EPS)
        state *= tl.exp(floor * sigmoid(rate * (step + bias)))
        state += (beta * (v - tl.sum(state * k, 1)))[:, None] * k
        tl.store(out + token * (V.heads * V.value_dim) + value_at, tl.sum(state * q, 1), is_value)
    if kept > 0:
        tl.store(stored, state, inside)


# As `reference.sigmoid_gated_norm`. A line is one head of one token, and all are contiguous.
# Grid: (cdiv(lines, R),).
@triton.jit(do_not_specialize=["count"])
def _sigmoid_gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    lines = (tl.program_id(0) * R + tl.arange(0, R)).to(tl.int64)[:, None]
    columns = tl.arange(0, C)[None, :]
    places, inside = lines * DIM + columns, (lines < count) & (columns < DIM)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    values *= tl.load(weight + columns, columns < DIM, 0.0)
    gains = sigmoid(tl.load(gate + places, inside, 0.0).to(tl.float32))
    tl.store(out + places, values * gains, inside)


def scan(x: Tokens, decay: Decay, floor: float, states: States, work: Work) -> Tensor:
    out = x.values.new_empty(x.values.shape)
    variant = Heads(**heads_of(x, states, max(1, TILE_VALUES // padded_width(states.shape[2]))))
    tensors = (*x, decay.log_rates, decay.step_bias, float(floor), out)
    for entries in (work.decodes, work.prefills):
        if entries is not None:
            grid = (len(entries) * variant.heads * variant.value_blocks,)
            launch(
                _scan_channels, grid, *tensors, entries, *place_of(states), variant, num_stages=1
            )
    return out


def sigmoid_gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.is_contiguous() and gate.is_contiguous()
    out, dim = torch.empty_like(x), len(weight)
    lines, columns = x.numel() // dim, padded_width(dim)
    rows = max(1, TILE_VALUES // columns)
    arguments = (x, gate, weight, out, lines, float(eps), dim, rows, columns)
    launch(_sigmoid_gated_norm, (cdiv(lines, rows),), *arguments)
    return out
