from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.launch import (
    await_inputs,
    few_rows,
    launch,
    padded_width,
    starts_next_early,
    warps_for,
    within,
)
from partita_kernels.operands import cdiv, next_power_of_2


@dataclass(frozen=True)
class _Heads:
    queries: int
    keys: int
    dim: int
    width: int  # `dim`, padded
    pairs: int  # rotated; the channels after them pass through
    interleaved: bool
    page: int
    block: int  # query heads a program
    key_block: int = 1
    query_step: int = 1  # heads from one query to the next
    norm_offset: float = 0.0
    value_dim: int = 0
    line: int = 0  # from one token's key to the next in the cache, and so for values
    keys_as_values: bool = False
    value_norm: bool = False
    early: bool = False


@triton.jit
def partner_channels(channels: tl.tensor, H: tl.constexpr) -> tl.tensor:
    if H.interleaved:
        return channels ^ 1
    else:
        return (channels + H.pairs) % (2 * H.pairs)


@triton.jit
def rope_factors(angles: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """Of each channel and of its partner, [1, H.width]; `angles` holds a token's cos and sin."""
    channels = tl.arange(0, H.width)[None, :]
    if H.interleaved:
        pairs, leads = channels // 2, channels % 2 == 0
    else:
        pairs, leads = channels % H.pairs, channels < H.pairs
    turned = channels < 2 * H.pairs
    cos = tl.load(angles + pairs, turned, 1.0)
    sin = tl.load(angles + H.pairs + pairs, turned, 0.0)
    return cos, tl.where(leads, -sin, sin)


@triton.jit
def load_rotated(
    source: tl.tensor,
    mask: tl.tensor,
    angles: tl.tensor,
    H: tl.constexpr,
    norm: tl.tuple = None,
) -> tl.tensor:
    """Heads [*, H.width]. A `norm` is its gains for channels and partners, and its eps."""
    channels = tl.arange(0, H.width)[None, :]
    mask = within(mask, channels, H.dim)
    x = tl.load(source + channels, mask, 0.0).to(tl.float32)
    if H.interleaved:  # swapping neighbours in registers keeps the loads wide
        even, odd = tl.split(tl.reshape(x, (x.shape[0], H.width // 2, 2)))
        partner = tl.reshape(tl.join(odd, even), x.shape)
    else:
        partner = tl.load(source + partner_channels(channels, H), mask, 0.0).to(tl.float32)
    cos, sin = rope_factors(angles, H)
    if norm is None:
        return x * cos + partner * sin
    else:
        inverse = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / H.dim + norm[2])
        return (x * (cos * norm[0]) + partner * (sin * norm[1])) * inverse


@triton.jit
def store_cached(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


# Norm and rotate queries and keys; write queries to `out`, and keys and values to their slot.
#
#   qkv           [T, *]  contiguous: queries * query_step heads, the keys, and any values
#   keys, values  [pages, keys, page, dim or value_dim]  lines lie H.line apart; offsets are int64
#   q_norm, k_norm  [dim], or None
#   key_gain, value_gain  multiply what is cached, or are None
#
# Grid: (T * the blocks of queries and then of keys,). The program of a key copies its value too.
@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    key_gain: tl.tensor,
    value_gain: tl.tensor,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    QUERY_BLOCKS: tl.constexpr = (H.queries + H.block - 1) // H.block
    BLOCKS: tl.constexpr = QUERY_BLOCKS + (H.keys + H.key_block - 1) // H.key_block
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the last tokens are still in L2
    token, block = (program // BLOCKS).to(tl.int64), program % BLOCKS
    key_block, channels, norm = block - QUERY_BLOCKS, tl.arange(0, H.width)[None, :], None
    if q_norm is not None:
        gains = tl.where(key_block < 0, q_norm, k_norm)
        partners = partner_channels(channels, H)
        own = tl.load(gains + channels, channels < H.dim, 0.0)
        other = tl.load(gains + partners, partners < H.dim, 0.0)
        if H.norm_offset != 0:
            own, other = own.to(tl.float32) + H.norm_offset, other.to(tl.float32) + H.norm_offset
        norm = own, other, eps
    await_inputs(OVERLAP, H.early)
    FIRST_KEY: tl.constexpr = H.queries * H.query_step * H.dim
    FIRST_VALUE: tl.constexpr = FIRST_KEY + (0 if H.keys_as_values else H.keys * H.dim)
    qkv += token * (FIRST_VALUE + H.keys * H.value_dim)
    angles += token * 2 * H.pairs
    if key_block < 0:
        heads = block * H.block + tl.arange(0, H.block)[:, None]
        source = qkv + heads * H.query_step * H.dim
        query = load_rotated(source, heads < H.queries, angles, H, norm)
        stored = within(heads < H.queries, channels, H.dim)
        tl.store(out + (token * H.queries + heads) * H.dim + channels, query, stored)
    else:
        kv_heads = key_block * H.key_block + tl.arange(0, H.key_block)[:, None]
        own_keys = qkv + (H.queries * H.query_step + kv_heads) * H.dim
        inside = within(kv_heads < H.keys, channels, H.dim)
        slot = tl.load(slots + token)
        if H.value_dim == H.dim:
            own_values, in_value = own_keys + (FIRST_VALUE - FIRST_KEY), inside
        else:
            own_values = qkv + FIRST_VALUE + kv_heads * H.value_dim
            in_value = inside & (channels < H.value_dim)
        value = tl.load(own_values + channels, in_value, 0.0).to(tl.float32)
        if H.value_norm:
            value *= tl.rsqrt(tl.sum(value * value, axis=1, keep_dims=True) / H.value_dim + eps)
        key = load_rotated(own_keys, inside, angles, H, norm)
        if key_gain is not None:
            key, value = key * key_gain, value * value_gain
        line = (slot // H.page * H.keys + kv_heads) * H.page + slot % H.page
        store_cached(keys + line * H.line + channels, key, inside)
        store_cached(values + line * H.line + channels, value, in_value)


# Rotate the queries' rope part; norm the latent, rotate the shared key, and cache the two.
#
#   queries  [T, queries, dim]      strides QUERY_STRIDE and HEAD_STRIDE
#   latent   [T, LATENT + dim]      stride LATENT_STRIDE
#   cache    [slots, LATENT + dim]  contiguous, as are `rotated` and `entries`
#
# Grid: (T, cdiv(queries, block) + 1). The last program of a token takes the latent.
@triton.jit
def _latent_rope_and_store(
    queries: tl.tensor,
    latent: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    norm: tl.tensor,
    rotated: tl.tensor,
    entries: tl.tensor,
    eps: tl.tensor,
    entry_gain: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_WIDTH: tl.constexpr,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels, columns = tl.arange(0, H.width)[None, :], tl.arange(0, LATENT_WIDTH)[None, :]
    in_key, in_content = channels < H.dim, columns < LATENT
    gain = tl.load(norm + columns, in_content, 0.0)
    await_inputs(OVERLAP, H.early)
    angles += token * 2 * H.pairs
    if tl.program_id(1) + 1 < tl.num_programs(1):
        heads = tl.program_id(1) * H.block + tl.arange(0, H.block)[:, None]
        source = queries + token * QUERY_STRIDE + heads * HEAD_STRIDE
        query = load_rotated(source, heads < H.queries, angles, H)
        stored = within(heads < H.queries, channels, H.dim)
        tl.store(rotated + (token * H.queries + heads) * H.dim + channels, query, stored)
    else:
        cached = cache + tl.load(slots + token) * (LATENT + H.dim)
        content = tl.load(latent + token * LATENT_STRIDE + columns, in_content, 0.0).to(tl.float32)
        key = load_rotated(latent + token * LATENT_STRIDE + LATENT, in_key, angles, H)
        content *= tl.rsqrt(tl.sum(content * content) / LATENT + eps) * gain
        if entry_gain is not None:
            content, key = content * entry_gain, key * entry_gain
        tl.store(entries + token * (LATENT + H.dim) + columns, content, in_content)
        tl.store(entries + token * (LATENT + H.dim) + LATENT + channels, key, in_key)
        store_cached(cached + columns, content, in_content)
        store_cached(cached + LATENT + channels, key, in_key)


def rope_and_store(
    qkv: Tensor,
    angles: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    interleaved: bool,
    *,
    norm_offset: float = 0.0,
    gated: bool = False,
    keys_as_values: bool = False,
    value_norm: bool = False,
    scales: tuple[float, float] | None = None,
) -> Tensor:
    (_, kv_heads, page, dim), value_dim, line = keys.shape, values.shape[3], keys.stride(2)
    assert qkv.is_contiguous() and keys.stride() == values.stride() and value_dim <= dim
    assert not kv_heads or keys.stride() == (kv_heads * page * line, page * line, line, 1)
    kv_width = kv_heads * (dim if keys_as_values else dim + value_dim)
    tokens, heads = len(qkv), (qkv.shape[1] - kv_width) // (dim * (1 + gated))
    most, per_thread = (4, 8) if few_rows(tokens) else (16, 32)
    block, key_block = (min(most, next_power_of_2(count)) for count in (heads, kv_heads))
    shape = _Heads(
        queries=heads,
        keys=kv_heads,
        dim=dim,
        width=padded_width(dim),
        pairs=angles.shape[-1],
        interleaved=interleaved,
        page=page,
        block=block,
        key_block=max(1, key_block),
        query_step=1 + gated,
        norm_offset=norm_offset,
        value_dim=value_dim,
        line=line,
        keys_as_values=keys_as_values,
        value_norm=value_norm,
        early=starts_next_early(tokens),
    )
    out = qkv.new_empty(tokens, heads, dim)
    grid = (tokens * (cdiv(heads, block) + cdiv(kv_heads, shape.key_block)),)
    tensors = (qkv, angles, slots, keys, values, *(norms or (None, None)), out)
    warps = warps_for(block * shape.width, per_thread)
    gains = (1 / scales[0], 1 / scales[1]) if scales else (None, None)
    launch(_rope_and_store, grid, *tensors, float(eps), *gains, shape, num_warps=warps)
    return out


def latent_rope_and_store(
    queries: Tensor,
    latent: Tensor,
    angles: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm: Tensor,
    eps: float,
    interleaved: bool,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = queries.shape
    assert queries.stride(2) == latent.stride(1) == 1 and cache.is_contiguous()
    shape = _Heads(
        queries=heads,
        keys=1,
        dim=dim,
        width=padded_width(dim),
        pairs=angles.shape[-1],
        interleaved=interleaved,
        page=cache.shape[2],
        block=16,
        early=starts_next_early(tokens),
    )
    rotated, entries = queries.new_empty(queries.shape), latent.new_empty(latent.shape)
    grid = (tokens, cdiv(heads, shape.block) + 1)
    tensors = (queries, latent, angles, slots, cache, norm, rotated, entries)
    layout = (*queries.stride()[:2], latent.stride(0), len(norm), padded_width(len(norm)), shape)
    numbers = (float(eps), 1 / scale if scale else None)
    launch(_latent_rope_and_store, grid, *tensors, *numbers, *layout, num_warps=2)
    return rotated, entries
