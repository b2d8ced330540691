"""Attention's operands, and the choice and launch of the kernel that takes them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from partita_kernels.attention.interface import SoftmaxParams
from partita_kernels.attention.items import Items
from partita_kernels.attention.tiled import tiled_flash
from partita_kernels.attention.tiling import Tiles
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import launch, padded_width
from partita_kernels.operands import cdiv


class Keys(NamedTuple):
    """Keys and values as [lines, width] matrices."""

    main: Tensor
    rope: Tensor | None  # a second part of each key, the same for all heads
    values: Tensor | None  # None: the main part is the value
    value_dim: int
    heads: int
    page_size: int  # 0: an item's keys are lines, its own last; head h is at column h * head_step
    head_step: int = 0

    @classmethod
    def paged(cls, keys: Tensor, values: Tensor) -> "Keys":
        _, heads, page_size, dim = keys.shape
        lines = values.view(-1, values.shape[3])
        return cls(keys.view(-1, dim), None, lines, values.shape[3], heads, page_size)

    @classmethod
    def latent(cls, cache: Tensor, latent_dim: int) -> "Keys":
        lines = cache.view(-1, cache.shape[3])
        return cls(
            lines[:, :latent_dim], lines[:, latent_dim:], None, latent_dim, 1, cache.shape[2]
        )


class Results(NamedTuple):
    """Normalised outputs [*, heads, value_dim], and base-2 log-sum-exps [*, heads] or None."""

    out: Tensor
    lse: Tensor | None
    scales: Tensor | None = None  # [*, heads]; then `out` takes FP8 codes


@dataclass(frozen=True)
class _Variant:
    rows: int
    keys: int
    peel: bool
    tma: bool
    alongside: bool
    loose: bool
    halved: bool  # multiply in float16, which takes one instruction to make from two FP8 values
    paired: bool  # and read the values two at a time
    heads: int
    all_heads: int  # of which the rope queries and the results may be a slice
    kv_heads: int
    tile_heads: int
    blocks: int  # of heads: the programs of one item
    key_dim: int
    rope_dim: int
    value_dim: int
    key_block: int  # those three, padded
    rope_block: int
    value_block: int
    page: int
    head_step: int
    query_token_stride: int
    query_head_stride: int
    key_stride: int
    rope_stride: int
    window: int
    chunked: bool
    soft_cap: float


def _specialise(
    queries: Tensor,
    rope_dim: int,
    keys: Keys,
    items: Items,
    softmax: SoftmaxParams,
    tiles: Tiles,
    results: Results,
) -> _Variant:
    _, heads, key_dim = queries.shape
    group = heads // keys.heads
    dims = (key_dim, rope_dim, keys.value_dim)
    widths = [dim and padded_width(dim) for dim in dims]
    # TMA pads a ragged head with zeros only where its line ends with it.
    ends_line = keys.rope is None and key_dim * keys.main.itemsize % 16 == 0
    tma = (
        tiles.tma
        and current_gpu().hopper
        and (keys.page_size == 0 or keys.page_size >= tiles.keys)
        and (ends_line or widths == list(dims))
    )
    halved = keys.main.itemsize == 1 and queries.itemsize == 2
    in_pairs = keys.values is not None and tiles.rows < 64 and (key_dim | keys.value_dim) % 32 == 0
    return _Variant(
        rows=tiles.rows,
        keys=tiles.keys,
        peel=tiles.peel,
        tma=tma,
        alongside=items.alongside,
        loose=items.loose,
        halved=halved,
        paired=halved and in_pairs and not (tma or triton.knobs.runtime.interpret),
        heads=heads,
        all_heads=results.out.stride(0) // keys.value_dim,
        kv_heads=keys.heads,
        tile_heads=min(group, tiles.rows),
        blocks=keys.heads * cdiv(group, tiles.rows),
        key_dim=key_dim,
        rope_dim=rope_dim,
        value_dim=keys.value_dim,
        key_block=widths[0],
        rope_block=widths[1],
        value_block=widths[2],
        page=keys.page_size,
        head_step=keys.head_step,
        query_token_stride=queries.stride(0),
        query_head_stride=queries.stride(1),
        key_stride=keys.main.stride(0),
        rope_stride=0 if keys.rope is None else keys.rope.stride(0),
        window=softmax.window or 0,
        chunked=softmax.chunked,
        soft_cap=softmax.soft_cap or 0.0,
    )


def flash(
    queries: Tensor,
    rope_queries: Tensor | None,
    keys: Keys,
    items: Items,
    positions: Tensor,
    page_table: Tensor,
    softmax: SoftmaxParams,
    tiles: Tiles,
    results: Results,
    parts: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    """`parts` holds the partial outputs, their log-sum-exps and `first_parts`."""
    assert queries.stride(2) == 1 and results.out[0].is_contiguous()
    assert keys.values is None or keys.values.stride() == keys.main.stride()
    rope_dim = 0 if rope_queries is None else rope_queries.shape[2]
    variant = _specialise(queries, rope_dim, keys, items, softmax, tiles, results)
    programs = (len(items.table) if items.used is None else items.usual) * variant.blocks
    lists = (items.table, items.used, positions, page_table, page_table.stride(0))
    rest = (*lists, softmax.scale * math.log2(math.e), variant)
    plain = not (softmax.chunked or softmax.soft_cap) and queries.itemsize == 2
    plain = plain and keys.value_dim == variant.key_dim and rope_dim in (0, 64)
    if tiles.pipelined and variant.tma and plain and keys.values is not None:
        from partita_kernels.attention import hopper  # only some Tritons can import it
        from partita_kernels.gluon import describe

        blocks_of = ([tiles.keys, dim] for dim in (variant.key_dim, rope_dim, keys.value_dim))
        cached = (
            part if part is None else describe(part, block)
            for part, block in zip(keys[:3], blocks_of, strict=True)
        )
        grid = (min(programs, current_gpu().sms),)
        tensors = (queries, rope_queries, *cached, softmax.sinks, *results)
        return launch(hopper.pipelined_flash, grid, *tensors, *rest, num_warps=4)

    if tiles.pipelined and plain and keys.values is None and not softmax.window:
        from partita_kernels.attention.hopper_latent import most_registers, pipelined_latent

        grid = (min(programs, current_gpu().sms),)
        tensors = (queries, rope_queries, *keys[:2], softmax.sinks, *results[:2], *parts)
        arguments, registers = (*tensors, len(items.table), *rest), most_registers(tiles.rows)
        return launch(pipelined_latent, grid, *arguments, num_warps=4, maxnreg=registers)

    def operand(matrix: Tensor | None, width: int) -> Any:
        described = variant.tma and matrix is not None
        return TensorDescriptor.from_tensor(matrix, [tiles.keys, width]) if described else matrix

    widths = variant.key_block, variant.rope_block, variant.value_block
    tensors = (queries, rope_queries, *map(operand, keys[:3], widths), softmax.sinks, *results)
    arguments = (*tensors, *parts, *rest)
    launch(tiled_flash, (programs,), *arguments, num_warps=tiles.warps, num_stages=tiles.stages)
