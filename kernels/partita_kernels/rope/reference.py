import torch
from torch import Tensor

from partita_kernels.norm.reference import rms_norm


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading channels of x [tokens, heads, dim] by angles [tokens, 2, pairs]."""
    pairs = angles.shape[-1]
    cos, sin = angles[:, None, 0], angles[:, None, 1]
    turned, rest = x[..., : 2 * pairs].float(), x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    halves = ((a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin))
    turned = torch.stack(halves, dim=-1 if interleaved else -2).flatten(-2)
    return torch.cat((turned, rest), dim=-1) if rest.numel() else turned


def _places(cache: Tensor, slots: Tensor) -> tuple[Tensor, slice, Tensor]:
    return slots // cache.shape[2], slice(None), slots % cache.shape[2]


def _store(cache: Tensor, places: tuple[Tensor, slice, Tensor], values: Tensor) -> None:
    if cache.dtype.itemsize == 1:
        limit = torch.finfo(cache.dtype).max
        values = values.clamp(-limit, limit)
    cache[places] = values.to(cache.dtype)


def store_lines(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    _store(cache, _places(cache, slots), values)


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
    """Norm and rotate queries and keys, cache keys and values, and return the queries.

    A row of `qkv` holds all queries, then all keys, then all values unless `keys_as_values`.
    Each cache is [pages, kv_heads, page, dim], where that of the values may be narrower.
    A layer that keeps no KV passes caches of no heads. If `gated`, a gate follows each query.
    Keys and values are divided by `scales` as they are cached.
    """
    _, kv_heads, _, dim = keys.shape
    first_value = qkv.shape[1] - kv_heads * values.shape[3]
    v = qkv[:, first_value:].unflatten(1, (kv_heads, values.shape[3]))
    qk = (qkv if keys_as_values else qkv[:, :first_value]).unflatten(1, (-1, dim))
    queries = qk.shape[1] - kv_heads
    if gated:
        qk, queries = torch.cat((qk[:, :queries:2], qk[:, queries:]), dim=1), queries // 2
    if value_norm:
        v = rms_norm(v, v.new_ones(1), eps)
    if norms:
        q, k = qk[:, :queries], qk[:, queries:]
        normed = (
            rms_norm(x, norm, eps, norm_offset) for x, norm in zip((q, k), norms, strict=True)
        )
        qk = torch.cat(tuple(normed), dim=1)
    qk, places = rotate(qk, angles, interleaved), _places(keys, slots)
    k = qk[:, queries:]
    if scales:
        k, v = k / scales[0], v.float() / scales[1]
    _store(keys, places, k)
    _store(values, places, v)
    return qk[:, :queries].to(qkv.dtype)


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
    """Return the rotated queries and the new cache entries, which are also stored.

    `queries` is [tokens, heads, rope_dim]. `latent` is [tokens, latent_dim + rope_dim]: its first
    part is normed and its second rotated. The cache is [pages, 1, page, latent_dim + rope_dim].
    The entries are divided by `scale`.
    """
    content, key = latent[:, None, : len(norm)], latent[:, None, len(norm) :]
    entries = torch.cat((rms_norm(content, norm, eps), rotate(key, angles, interleaved)), dim=-1)
    entries = entries / scale if scale else entries
    store_lines(cache, slots, entries)
    return rotate(queries, angles, interleaved).to(queries.dtype), entries[:, 0].to(latent.dtype)
