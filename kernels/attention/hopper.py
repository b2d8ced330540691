"""Long prefills on Hopper: `flash.py`'s kernel with its pipeline written out, in Triton's Gluon.

One warp copies keys and values into a ring of buffers. Two groups of four warps take 64 query
rows each, and start a tile's scores before they weigh the tile before it, so that the softmax
runs under the products. It takes whole and resumed items, with no window or soft cap.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernels.attention import flash
from kernels.launch import await_inputs

INF = gl.constexpr(float("inf"))
GROUP_ROWS = gl.constexpr(64)
RESUME = gl.constexpr(flash.RESUME)


@gluon.constexpr_function
def _product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _operand_layout(columns: int) -> Any:
    return gl.DotOperandLayout(0, _product_layout(columns), k_width=2)


@gluon.constexpr_function
def _memory_layout(columns: int) -> Any:
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _program(turn: gl.tensor) -> gl.tensor:
    """Items come longest first, so going back and forth over them evens out the work."""
    own, width = gl.program_id(0), gl.num_programs(0)
    return turn * width + gl.where(turn % 2 == 0, own, width - 1 - own)


@gluon.jit
def _turns(programs: gl.tensor) -> gl.tensor:
    full = programs // gl.num_programs(0)
    return full + (_program(full) < programs).to(gl.int32)


@gluon.jit
def _copy_keys(work: gl.tuple, sources: gl.tuple, ring: gl.tuple, V: gl.constexpr) -> None:
    items, programs = work
    keys, rope_keys, values, page_table, row_pages = sources
    k_tiles, rope_tiles, v_tiles, k_full, k_free, v_full, v_free = ring
    K_BYTES: gl.constexpr = V.keys * (V.key_dim + V.rope_dim) * 2
    copied = 0
    for turn in range(_turns(programs)):
        _, _, row, begin, end, _ = flash.load_item(items, _program(turn), V)
        kv_head = _program(turn) % V.blocks // (V.blocks // V.kv_heads)
        pages, column = page_table + row.to(gl.int64) * row_pages, kv_head * V.head_step
        tiles = gl.cdiv(end - begin, V.keys)
        for back in range(tiles):
            line = begin + (tiles - 1 - back) * V.keys
            if V.page > 0:
                line = (
                    gl.load(pages + line // V.page) * V.kv_heads + kv_head
                ) * V.page + line % V.page
            at, phase = copied % V.stages, (copied // V.stages & 1) ^ 1
            mbarrier.wait(k_free.index(at), phase)
            mbarrier.expect(k_full.index(at), K_BYTES)
            tma.async_copy_global_to_shared(
                keys, [line, column], k_full.index(at), k_tiles.index(at)
            )
            if V.rope_dim > 0:
                target = rope_tiles.index(at)
                tma.async_copy_global_to_shared(rope_keys, [line, 0], k_full.index(at), target)
            mbarrier.wait(v_free.index(at), phase)
            mbarrier.expect(v_full.index(at), V.keys * V.value_dim * 2)
            tma.async_copy_global_to_shared(
                values, [line, column], v_full.index(at), v_tiles.index(at)
            )
            copied += 1


@gluon.jit
def _rows(
    item: gl.tuple, block: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Each row's token and head, and whether it exists."""
    GROUP: gl.constexpr = V.heads // V.kv_heads
    BLOCKS: gl.constexpr = V.blocks // V.kv_heads
    lanes = HALF * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    member = block % BLOCKS * V.tile_heads + lanes % V.tile_heads
    live = (lanes // V.tile_heads < item[1]) & (member < GROUP)
    tokens = item[0] + gl.minimum(lanes // V.tile_heads, item[1] - 1)
    return tokens.to(gl.int64), block // BLOCKS * GROUP + member, live


@gluon.jit
def _row_pointers(
    base: gl.tensor,
    item: gl.tuple,
    block: gl.tensor,
    TOKEN_STRIDE: gl.constexpr,
    HEAD_STRIDE: gl.constexpr,
    DIM: gl.constexpr,
    HALF: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    tokens, heads, live = _rows(item, block, HALF, _memory_layout(DIM), V)
    channels = gl.arange(0, DIM, gl.SliceLayout(0, _memory_layout(DIM)))
    return base + (tokens * TOKEN_STRIDE + heads * HEAD_STRIDE)[:, None] + channels[None, :], live[
        :, None
    ]


@gluon.jit
def _start_scores(
    queries: gl.tuple, ring: gl.tuple, taken: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    at = taken % V.stages
    mbarrier.wait(ring[3].index(at), taken // V.stages & 1)
    scores = gl.zeros([GROUP_ROWS, V.keys], gl.float32, _product_layout(V.keys))
    keys = ring[0].index(at).permute((1, 0))
    scores = warpgroup_mma(queries[0], keys, scores, use_acc=False, is_async=True)
    if V.rope_dim > 0:
        scores = warpgroup_mma(queries[1], ring[1].index(at).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _start_weighing(
    weights: gl.tensor, total: gl.tensor, ring: gl.tuple, taken: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    mbarrier.wait(ring[5].index(taken % V.stages), taken // V.stages & 1)
    return warpgroup_mma(weights, ring[2].index(taken % V.stages), total, is_async=True)


@gluon.jit
def _softmax(
    scores: gl.tensor,
    peak: gl.tensor,
    mass: gl.tensor,
    limits: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """`limits` is each row's last visible key within the tile, or None if it sees them all."""
    if limits is not None:
        places = gl.arange(0, V.keys, gl.SliceLayout(0, _product_layout(V.keys)))
        scores = gl.where(places[None, :] <= limits[:, None], scores, -INF)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    base = new_peak if limits is None else gl.where(new_peak > -INF, new_peak, 0.0)
    weights, decay = gl.exp2(scores * scale - base[:, None]), gl.exp2(peak - base)
    return weights, new_peak, mass * decay + gl.sum(weights, 1), decay


@gluon.jit
def _scaled(total: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def _next_tile(
    state: gl.tuple,
    queries: gl.tuple,
    ring: gl.tuple,
    limits: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Score the next tile, and weigh the values of the one before."""
    weights, total, peak, mass, taken = state
    scores = _start_scores(queries, ring, taken + 1, V)
    total = _start_weighing(weights, total, ring, taken, V)
    scores = warpgroup_mma_wait(1, deps=[scores])
    new_weights, peak, mass, decay = _softmax(scores, peak, mass, limits, scale, V)
    total, weights = warpgroup_mma_wait(0, deps=[total, weights])
    gl.thread_barrier()  # one thread speaks for the four warps
    mbarrier.arrive(ring[4].index((taken + 1) % V.stages))
    mbarrier.arrive(ring[6].index(taken % V.stages))
    weights = gl.convert_layout(new_weights.to(weights.dtype), weights.type.layout)
    return weights, _scaled(total, decay), peak, mass, taken + 1


@gluon.jit
def _attend(
    work: gl.tuple, tensors: gl.tuple, ring: gl.tuple, HALF: gl.constexpr, V: gl.constexpr
) -> None:
    items, programs = work
    query_base, rope_base, out, lse, positions, scale = tensors
    SCORES: gl.constexpr = _product_layout(V.keys)
    TOTAL: gl.constexpr = _product_layout(V.value_dim)
    taken = 0
    for turn in range(_turns(programs)):
        item, block = flash.load_item(items, _program(turn), V), _program(turn) % V.blocks
        first, _, _, begin, end, part = item
        source, live = _row_pointers(
            query_base, item, block, V.query_token_stride, V.query_head_stride, V.key_dim, HALF, V
        )
        q = gl.convert_layout(gl.load(source, live, 0.0), _operand_layout(V.keys))
        queries = (q, q)
        if V.rope_dim > 0:
            rope, rope_live = _row_pointers(
                rope_base, item, block, V.heads * V.rope_dim, V.rope_dim, V.rope_dim, HALF, V
            )
            queries = (q, gl.convert_layout(gl.load(rope, rope_live, 0.0), _operand_layout(V.keys)))
        tokens, heads, row_live = _rows(item, block, HALF, SCORES, V)
        least = gl.load(positions + first) if V.page > 0 else first
        limits = gl.minimum((tokens - first).to(gl.int32) + least, end - 1)
        total = gl.zeros([GROUP_ROWS, V.value_dim], gl.float32, TOTAL)
        peak = gl.full([GROUP_ROWS], -INF, gl.float32, gl.SliceLayout(1, SCORES))
        mass = gl.zeros_like(peak)
        if V.page == 0 and part == RESUME:
            earlier, out_live = _row_pointers(
                out, item, block, V.heads * V.value_dim, V.value_dim, V.value_dim, HALF, V
            )
            total = gl.convert_layout(gl.load(earlier, out_live, 0.0), TOTAL).to(gl.float32)
            peak, mass = gl.load(lse + tokens * V.heads + heads, row_live, 0.0), mass + 1

        # From the last keys to the first, so that the tiles that need a mask come first.
        tiles = gl.cdiv(end - begin, V.keys)
        start = begin + (tiles - 1) * V.keys
        scores = warpgroup_mma_wait(0, deps=[_start_scores(queries, ring, taken, V)])
        gl.thread_barrier()
        mbarrier.arrive(ring[4].index(taken % V.stages))
        weights, peak, mass, decay = _softmax(scores, peak, mass, limits - start, scale, V)
        weights = gl.convert_layout(weights.to(q.dtype), _operand_layout(V.value_dim))
        if start + V.keys > end:
            _clear_unwritten(ring, taken, end - start, V)
        state = (weights, _scaled(total, decay), peak, mass, taken)
        unmasked = gl.minimum(tiles - 1, gl.maximum(least + 1 - begin, 0) // V.keys)
        for back in range(1, tiles - unmasked):
            state = _next_tile(state, queries, ring, limits - (start - back * V.keys), scale, V)
        for _ in range(unmasked):
            state = _next_tile(state, queries, ring, None, scale, V)
        weights, total, peak, mass, taken = state
        total = _start_weighing(weights, total, ring, taken, V)
        total, weights = warpgroup_mma_wait(0, deps=[total, weights])
        gl.thread_barrier()
        mbarrier.arrive(ring[6].index(taken % V.stages))
        taken += 1

        result = _scaled(total, 1.0 / mass).to(q.dtype)
        target, target_live = _row_pointers(
            out, item, block, V.heads * V.value_dim, V.value_dim, V.value_dim, HALF, V
        )
        gl.store(target, gl.convert_layout(result, _memory_layout(V.value_dim)), target_live)


@gluon.jit
def _clear_unwritten(ring: gl.tuple, taken: gl.tensor, written: gl.tensor, V: gl.constexpr) -> None:
    """The lines past the end may hold another request's NaN. Both groups write the same zeros."""
    LAYOUT: gl.constexpr = _memory_layout(V.value_dim)
    mbarrier.wait(ring[5].index(taken % V.stages), taken // V.stages & 1)
    tile = ring[2].index(taken % V.stages)
    lines = gl.arange(0, V.keys, gl.SliceLayout(1, LAYOUT))
    tile.store(gl.where(lines[:, None] < written, tile.load(LAYOUT), 0.0))
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _barriers(COUNT: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [V.stages, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(V.stages):
        mbarrier.init(barriers.index(at), count=COUNT)
    return barriers


@gluon.jit
def _tiles(source: gl.tensor, V: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [V.stages, V.keys, source.block_type.shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


# The arguments are those of `flash._flash`. Grid: at most one program for each processor.
@gluon.jit(do_not_specialize=["row_pages"])
def pipelined_flash(
    queries: gl.tensor,
    rope_queries: gl.tensor,
    keys: gl.tensor,
    rope_keys: gl.tensor,
    values: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    items: gl.tensor,
    used: gl.tensor,
    positions: gl.tensor,
    page_table: gl.tensor,
    row_pages: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    k_tiles = _tiles(keys, V)
    rope_tiles = _tiles(rope_keys, V) if V.rope_dim > 0 else k_tiles
    signals = (_barriers(1, V), _barriers(2, V), _barriers(1, V), _barriers(2, V))
    ring = (k_tiles, rope_tiles, _tiles(values, V)) + signals  # noqa: RUF005 (no * in a kernel)
    work = (items, gl.load(used) * V.blocks)
    await_inputs(OVERLAP)
    tensors = (queries, rope_queries, out, lse, positions, scale)
    sources = (keys, rope_keys, values, page_table, row_pages)
    gl.warp_specialize(
        [
            (_attend, (work, tensors, ring, gl.constexpr(0), V)),
            (_attend, (work, tensors, ring, gl.constexpr(1), V)),
            (_copy_keys, (work, sources, ring, V)),
        ],
        [4, 1],
        [232, 40],
    )


def describe(matrix: Tensor, block: list[int]) -> TensorDescriptor:
    dtype = gl.bfloat16 if matrix.dtype == torch.bfloat16 else gl.float16
    return TensorDescriptor.from_tensor(
        matrix, block, gl.NVMMASharedLayout.get_default_for(block, dtype)
    )
