import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.embedding import reference
from partita_kernels.embedding.reference import Located, RopeShifts
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import cdiv, next_power_of_2

SUPPLIED = tl.constexpr(reference.SUPPLIED)


# Grid: (T,). Both tables are contiguous, with one row a request. `shifts` and `axes` may be None.
@triton.jit(do_not_specialize=["row_tokens", "row_pages"])
def _locate(
    rows: tl.tensor,
    positions: tl.tensor,
    token_table: tl.tensor,
    page_table: tl.tensor,
    frequencies: tl.tensor,
    shifts: tl.tensor,
    axes: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    row_tokens: tl.tensor,
    row_pages: tl.tensor,
    gain: tl.tensor,
    PAGE: tl.constexpr,
    PAIRS: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    page = tl.load(page_table + row * row_pages + position // PAGE).to(tl.int64)
    tl.store(ids + token, tl.load(token_table + row * row_tokens + position))
    tl.store(slots + token, page * PAGE + position % PAGE)
    pairs = tl.arange(0, C)
    if shifts is None:
        place = position
    else:
        place = position + tl.load(shifts + token * 3 + tl.load(axes + pairs, pairs < PAIRS, 0))
    angle = place.to(tl.float32) * tl.load(frequencies + pairs, pairs < PAIRS, 0.0)
    tl.store(angles + token * 2 * PAIRS + pairs, tl.cos(angle) * gain, pairs < PAIRS)
    tl.store(angles + (token * 2 + 1) * PAIRS + pairs, tl.sin(angle) * gain, pairs < PAIRS)


# Grid: (T, cdiv(WIDTH, C)). `table`, `supplied` and `out` are contiguous.
@triton.jit(do_not_specialize=["first_id", "table_rows"])
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    supplied: tl.tensor,
    out: tl.tensor,
    first_id: tl.tensor,
    table_rows: tl.tensor,
    gain: tl.tensor,
    supplied_gain: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * C + tl.arange(0, C)
    inside = columns < WIDTH
    token_id = tl.load(ids + token).to(tl.int64)
    local = token_id - first_id
    in_table = (local >= 0) & (local < table_rows)
    is_supplied = (token_id == SUPPLIED) & (first_id == 0)
    looked_up = tl.load(table + local * WIDTH + columns, inside & in_table, 0.0).to(tl.float32)
    given = tl.load(supplied + token * WIDTH + columns, inside & is_supplied, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, looked_up * gain + given * supplied_gain, inside)


def locate(
    rows: Tensor,
    positions: Tensor,
    token_table: Tensor,
    page_table: Tensor,
    page_size: int,
    frequencies: Tensor,
    gain: float,
    shifts: RopeShifts | None = None,
) -> Located:
    tokens, pairs = len(rows), len(frequencies)
    located = Located(
        rows.new_empty(tokens),
        rows.new_empty(tokens, dtype=torch.int64),
        frequencies.new_empty(tokens, 2, pairs),
    )
    inputs = (rows, positions, token_table, page_table, frequencies, *(shifts or (None, None)))
    numbers = (token_table.stride(0), page_table.stride(0), float(gain))
    sizes = (page_size, pairs, next_power_of_2(pairs))
    launch(_locate, (tokens,), *inputs, *located, *numbers, *sizes, num_warps=2)
    return located


def embed(
    ids: Tensor,
    table: Tensor,
    first_id: int,
    supplied: Tensor,
    gain: float,
    supplied_gain: float = 1.0,
) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(len(ids), width)
    grid = (len(ids), cdiv(width, 1024))
    numbers = (first_id, len(table), float(gain), float(supplied_gain))
    launch(_embed, grid, ids, table, supplied, out, *numbers, width, 1024)
    return out
