import triton
import triton.language as tl
from torch import Tensor

from partita_kernels import operands
from partita_kernels.launch import await_inputs, launch, starts_next_early, warps_for
from partita_kernels.operands import Activations, Encoding, cdiv, next_power_of_2

GROUP = tl.constexpr(operands.GROUP)
SMALLEST_AMAX = tl.constexpr(operands.SMALLEST_AMAX)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it to a float32 rounds away the fraction


@triton.jit
def to_codes(scaled: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING == "int8":
        # The sum's low bits are the rounded value, so no slow conversion is needed.
        return (scaled + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return scaled.to(tl.float8e4nv)


@triton.jit
def scale_of(values: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The scale for the last axis. A NaN reaches it, since int8 codes cannot carry one."""
    magnitudes = tl.where(values == values, tl.abs(values), float("inf"))
    amax = tl.maximum(tl.max(magnitudes, axis=-1), SMALLEST_AMAX)
    return amax / (127.0 if ENCODING == "int8" else 448.0)


# Quantise float32 `values` [R, C] into `rows` (int64) of contiguous codes [*, WIDTH] and scales.
# Columns from WIDTH on must be zero, and C is a multiple of GROUP. Only `live` rows are written.
@triton.jit
def store_quantized(
    values: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    R: tl.constexpr = values.shape[0]
    C: tl.constexpr = values.shape[1]
    if ENCODING == "fp8_group":
        GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        grouped = tl.reshape(values, (R, C // GROUP, GROUP))
        scale = scale_of(grouped, ENCODING)
        scaled = tl.reshape(grouped * (1.0 / scale)[:, :, None], (R, C))
        groups = tl.arange(0, C // GROUP)[None, :]
        tl.store(scales + rows[:, None] * GROUPS + groups, scale, live[:, None] & (groups < GROUPS))
    else:
        scale = scale_of(values, ENCODING)
        scaled = values * (1.0 / scale)[:, None]
        tl.store(scales + rows, scale, live)
    columns = tl.arange(0, C)[None, :]
    inside = live[:, None] & (columns < WIDTH)
    tl.store(codes + rows[:, None] * WIDTH + columns, to_codes(scaled, ENCODING), inside)


# Grid: (cdiv(tokens, R),). x is contiguous [tokens, WIDTH].
@triton.jit(do_not_specialize=["tokens"])
def _encode(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP, EARLY)
    rows = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    columns = tl.arange(0, C)[None, :]
    live = rows < tokens
    values = tl.load(x + rows[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH), 0.0)
    store_quantized(values.to(tl.float32), rows, live, codes, scales, WIDTH, ENCODING)


def row_block(width: int) -> int:
    return max(operands.GROUP, next_power_of_2(width))


def quantize(x: Tensor, encoding: Encoding) -> Activations:
    if encoding == "plain":
        return Activations(x)
    assert x.is_contiguous()
    tokens, width = x.shape
    _, codes, scales = Activations.empty(x, x.dtype, encoding, keep_plain=False)
    columns = row_block(width)
    rows = max(1, 2048 // columns)
    grid = (cdiv(tokens, rows),)
    warps = warps_for(rows * columns)
    layout = (width, encoding, rows, columns, starts_next_early(tokens))
    launch(_encode, grid, x, codes, scales, tokens, *layout, num_warps=warps)
    return Activations(x, codes, scales)
