import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation_quant.fused import row_block, store_quantized
from partita_kernels.launch import await_inputs, few_rows, launch, starts_next_early, warps_for
from partita_kernels.operands import Activations, Encoding, cdiv


@triton.jit
def load_sum(
    first: tl.tensor, inside: tl.tensor, PARTIALS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    total = tl.load(first, inside, 0.0).to(tl.float32)
    for partial in tl.static_range(1, PARTIALS):
        total += tl.load(first + partial * WIDTH, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def add_to_residual(
    total: tl.tensor,
    old: tl.tensor,
    residual: tl.tensor,
    inside: tl.tensor,
    gain: tl.tensor,
    scalar: tl.tensor,
) -> tl.tensor:
    """`old` was loaded from `residual`. Returns the new values, rounded as they are stored."""
    total = old + gain * total
    if scalar is not None:
        total *= tl.load(scalar)
    updated = total.to(residual.dtype.element_ty)
    tl.store(residual, updated, inside)
    return updated.to(tl.float32)


@triton.jit
def rms_norm(
    row: tl.tensor, scale: tl.tensor, eps: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * (scale.to(tl.float32) + offset)


# residual += gain * sum(partials); then the residual's RMS norm, plain, quantised or both.
#
#   partials  [T, PARTIALS, WIDTH]  tokens lie STRIDE apart; summed in order, in float32
#   residual  [T, WIDTH]            or None, to norm the sum alone
#   scalar    [1]                   multiplies the new residual; or None
#   plain, codes, scales            outputs; None where not wanted
#
# Grid: (T,). One program holds a whole row.
@triton.jit
def _add_norm(
    partials: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    scalar: tl.tensor,
    plain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    STRIDE: tl.constexpr,
    PARTIALS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, C)[None, :]
    inside = columns < WIDTH
    scale = tl.load(weight + columns, inside, 0.0)
    await_inputs(OVERLAP, EARLY)
    total = load_sum(partials + token * STRIDE + columns, inside, PARTIALS, WIDTH)
    if residual is not None:
        stream = residual + token * WIDTH + columns
        total = add_to_residual(total, tl.load(stream, inside, 0.0), stream, inside, gain, scalar)
    normed = rms_norm(total, scale, eps, offset, WIDTH)
    if plain is not None:
        tl.store(plain + token * WIDTH + columns, normed, inside)
    if codes is not None:
        rows = token + tl.arange(0, 1)
        store_quantized(normed, rows, rows >= 0, codes, scales, WIDTH, ENCODING)


# Grid: (T, cdiv(WIDTH, C)).
@triton.jit
def _sum_partials(
    partials: tl.tensor,
    out: tl.tensor,
    PARTIALS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * C + tl.arange(0, C)
    total = load_sum(
        partials + token * PARTIALS * WIDTH + columns, columns < WIDTH, PARTIALS, WIDTH
    )
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, count, width = partials.shape
    if count == 1 and partials.dtype == dtype:
        return partials[:, 0]
    assert partials.is_contiguous()
    out = partials.new_empty(tokens, width, dtype=dtype)
    launch(_sum_partials, (tokens, cdiv(width, 1024)), partials, out, count, width, 1024)
    return out


def add_norm(
    partials: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    gain: float = 1.0,
    scalar: Tensor | None = None,
    offset: float = 0.0,
    encoding: Encoding = "plain",
    keep_plain: bool = False,
    out: Tensor | None = None,
) -> Activations:
    tokens, count, width = partials.shape
    assert partials[0].is_contiguous() and (residual is None or residual.is_contiguous())
    if out is None:
        result = Activations.empty(partials, weight.dtype, encoding, keep_plain)
    else:
        assert encoding == "plain" and out.is_contiguous()
        result = Activations(out)
    columns = row_block(width)
    layout = (partials.stride(0), count, width, encoding, columns, starts_next_early(tokens))
    warps = warps_for(columns, per_thread=8 if few_rows(tokens) else 16)
    numbers = (float(eps), float(gain), float(offset))
    launch(
        _add_norm,
        (tokens,),
        partials,
        residual,
        weight,
        scalar,
        *result,
        *numbers,
        *layout,
        num_warps=warps,
    )
    return result


# As `reference.mean_squares`. Tokens lie STRIDE apart. Grid: (T, 2).
@triton.jit
def _mean_squares(
    x: tl.tensor,
    means: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, section, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, C)
    width = tl.where(section == 0, FIRST, SECOND)
    values = tl.load(x + token * STRIDE + section * FIRST + columns, columns < width, 0.0)
    values = values.to(tl.float32)
    tl.store(means + token * 2 + section, tl.sum(values * values) / width)


# As `reference.norm_sections`. Grid: (T, cdiv(FIRST + SECOND, C)).
@triton.jit
def _norm_sections(
    x: tl.tensor,
    means: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * C + tl.arange(0, C)
    leading, inside = columns < FIRST, columns < FIRST + SECOND
    weights = tl.load(first + columns, leading, 0.0).to(tl.float32)
    weights += tl.load(second + columns - FIRST, inside & ~leading, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    mean = tl.where(leading, tl.load(means + token * 2), tl.load(means + token * 2 + 1))
    places = x + token * STRIDE + columns
    tl.store(
        places, tl.load(places, inside).to(tl.float32) * tl.rsqrt(mean + eps) * weights, inside
    )


def mean_squares(x: Tensor, first: int, second: int) -> Tensor:
    assert x.stride(1) == 1
    means, columns = x.new_empty(len(x), 2, dtype=torch.float32), row_block(max(first, second))
    layout, warps = (x.stride(0), first, second, columns), warps_for(columns, per_thread=16)
    launch(_mean_squares, (len(x), 2), x, means, *layout, num_warps=warps)
    return means


def norm_sections(x: Tensor, means: Tensor, first: Tensor, second: Tensor, eps: float) -> Tensor:
    assert x.stride(1) == 1 and means.is_contiguous()
    grid = (len(x), cdiv(len(first) + len(second), 1024))
    layout = (x.stride(0), len(first), len(second), 1024)
    launch(_norm_sections, grid, x, means, first, second, float(eps), *layout)
    return x
