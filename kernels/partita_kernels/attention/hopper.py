"""Long prefills on Hopper: `tiled.py`'s kernel with its pipeline written out, in Triton's Gluon.

One warp copies keys and values into a ring of buffers. Two groups of four warps take 64 query
rows each, and start a tile's scores before they weigh the tile before it, so that the softmax
runs under the GEMMs. It takes items that are not cut into parts, with no chunks or soft cap.
An FP8 cache arrives in smaller rings, from which four copying warps widen it to float16.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.activation_quant.fused import SMALLEST_AMAX
from partita_kernels.attention.hopper_rows import program_at, rows_of
from partita_kernels.attention.items import RESUME, load_item
from partita_kernels.attention.tiled import INF, LOG2_E
from partita_kernels.gluon import barriers, shared_tiles, thread_barrier, tma_load
from partita_kernels.launch import await_inputs

GROUP_ROWS, STAGES, FP8_STAGES = gl.constexpr(64), gl.constexpr(4), gl.constexpr(3)
# A row keeps its maximum until a score passes it by this much, so the sums seldom need scaling.
# Weights then reach 2^8, which float16 holds.
HEADROOM = gl.constexpr(8.0)
_RESUME = gl.constexpr(RESUME)


@gluon.constexpr_function
def _mma_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _operand_layout(columns: int) -> Any:
    return gl.DotOperandLayout(0, _mma_layout(columns), k_width=2)


@gluon.constexpr_function
def _memory_layout(columns: int) -> Any:
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _turns(programs: gl.tensor) -> gl.tensor:
    full = programs // gl.num_programs(0)
    return full + (program_at(full) < programs).to(gl.int32)


@gluon.jit
def _copy_keys(
    work: gl.tuple, sources: gl.tuple, arrivals: gl.tuple, rings: gl.tuple, V: gl.constexpr
) -> None:
    """Copy keys and values into `arrivals`, which are the `rings` unless the cache is in FP8."""
    items, programs = work
    keys, rope_keys, values, page_table, row_pages = sources
    copied = 0
    for turn in range(_turns(programs)):
        _, _, row, begin, end, _ = load_item(items, program_at(turn), V)
        kv_head = program_at(turn) % V.blocks // (V.blocks // V.kv_heads)
        pages, tiles = page_table + row.to(gl.int64) * row_pages, gl.cdiv(end - begin, V.keys)
        start = begin + (tiles - 1) * V.keys
        page = gl.load(pages + start // V.page) if V.page > 0 else 0
        for _ in range(tiles):
            line = (page * V.kv_heads + kv_head) * V.page + start % V.page if V.page > 0 else start
            start -= V.keys
            _copy_tile(keys, line, kv_head * V.head_step, arrivals[0], copied, V)
            if V.rope_dim > 0:
                _copy_tile(rope_keys, line, 0, arrivals[2], copied, V)
            _copy_tile(values, line, kv_head * V.head_step, arrivals[1], copied, V)
            copied += 1
            if V.halved:  # noqa: SIM102 (this test is made while compiling, the next is not)
                if copied >= FP8_STAGES:
                    _widen_tiles(arrivals, rings, copied - FP8_STAGES, V)
            if V.page > 0:
                page = gl.load(pages + gl.maximum(start, 0) // V.page)
    if V.halved:
        for taken in range(gl.maximum(copied - FP8_STAGES + 1, 0), copied):
            _widen_tiles(arrivals, rings, taken, V)


@gluon.jit
def _copy_tile(
    source: gl.tensor,
    line: gl.tensor,
    column: gl.tensor,
    ring: gl.tuple,
    copied: gl.tensor,
    V: gl.constexpr,
) -> None:
    if V.halved:  # these warps have read the buffer themselves
        tile, full = ring[0].index(copied % FP8_STAGES), ring[1].index(copied % FP8_STAGES)
    else:
        tile, full = _await_room(ring, copied)
    mbarrier.expect(full, V.keys * tile.shape[1] * tile.dtype.primitive_bitwidth // 8)
    tma_load(source, [line, column], full, tile)


@gluon.jit
def _widen_tiles(arrivals: gl.tuple, rings: gl.tuple, taken: gl.tensor, V: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // V.key_dim, V.key_dim // 8], [4, 1], [1, 0]
    )
    for SIDE in gl.static_range(2):
        narrow = _await_tile(arrivals[SIDE], taken).load(LAYOUT)
        _await_room(rings[SIDE], taken)[0].store(narrow.to(gl.float16))
    fence_async_shared()
    for SIDE in gl.static_range(2):
        mbarrier.arrive(rings[SIDE][1].index(taken % STAGES))


@gluon.jit
def _await_room(ring: gl.tuple, filled: gl.tensor) -> gl.tuple:
    """The next buffer to fill, and the barrier that says when it is full."""
    tiles, full, free = ring
    at = filled % tiles.shape[0]
    mbarrier.wait(free.index(at), (filled // tiles.shape[0] & 1) ^ 1)
    return tiles.index(at), full.index(at)


@gluon.jit
def _await_tile(ring: gl.tuple, taken: gl.tensor) -> gl.tensor:
    at = taken % ring[0].shape[0]
    mbarrier.wait(ring[1].index(at), taken // ring[0].shape[0] & 1)
    return ring[0].index(at)


@gluon.jit
def _free_tile(ring: gl.tuple, taken: gl.tensor) -> None:
    """One thread arrives for the group, once all of its warps have come this far."""
    mbarrier.arrive(ring[2].index(taken % ring[0].shape[0]))


@gluon.jit
def _rows(
    item: gl.tuple, block: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    lanes = HALF * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    return rows_of(item, block, lanes, V)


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
    rows = base + tokens * TOKEN_STRIDE + heads * HEAD_STRIDE
    return rows[:, None] + channels[None, :], live[:, None]


@gluon.jit
def _load_queries(
    queries: gl.tuple, item: gl.tuple, block: gl.tensor, HALF: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Their main part, and their rope part or the main one again."""
    source, live = _row_pointers(
        queries[0], item, block, V.query_token_stride, V.query_head_stride, V.key_dim, HALF, V
    )
    main = gl.load(source, live, 0.0)
    if V.rope_dim == 0:
        return main, main
    else:
        turned, exists = _row_pointers(
            queries[1], item, block, V.all_heads * V.rope_dim, V.rope_dim, V.rope_dim, HALF, V
        )
        return main, gl.load(turned, exists, 0.0)


@gluon.jit
def _start_scores(q: gl.tuple, rings: gl.tuple, taken: gl.tensor, V: gl.constexpr) -> gl.tensor:
    keys = _await_tile(rings[0], taken).permute((1, 0))
    if V.rope_dim > 0:
        rope_keys = _await_tile(rings[2], taken).permute((1, 0))
    unread = gl.zeros([GROUP_ROWS, V.keys], gl.float32, _mma_layout(V.keys))
    scores = warpgroup_mma(q[0], keys, unread, use_acc=False, is_async=True)
    if V.rope_dim > 0:
        scores = warpgroup_mma(q[1], rope_keys, scores, is_async=True)
    return scores


@gluon.jit
def _free_keys(rings: gl.tuple, taken: gl.tensor, V: gl.constexpr) -> None:
    _free_tile(rings[0], taken)
    if V.rope_dim > 0:
        _free_tile(rings[2], taken)


@gluon.jit
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    limits: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """`limits` is each row's last visible key within the tile, or None if it sees them all."""
    if limits is not None:
        places = gl.arange(0, V.keys, gl.SliceLayout(0, _mma_layout(V.keys)))
        scores = gl.where(places[None, :] <= limits[:, None], scores, -INF)
        if V.window > 0:
            scores = gl.where(places[None, :] > limits[:, None] - V.window, scores, -INF)
    highest = gl.max(scores, 1) * scale
    new_max = gl.where(highest > row_max + HEADROOM, highest, row_max)
    base = new_max if limits is None else gl.where(new_max > -INF, new_max, 0.0)
    weights, decay = gl.exp2(scores * scale - base[:, None]), gl.exp2(row_max - base)
    return weights, new_max, row_sum * decay + gl.sum(weights, 1), decay


@gluon.jit
def _scaled(total: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.constexpr_function
def _unless_all_ones(pack: int) -> tuple[str, str]:
    """Scale a thread's `pack` values, which lie in two rows by turns of two, behind a branch."""
    factors = 2 * pack, 2 * pack + 2
    products = "".join(f"mul.f32 ${at}, ${at}, ${factors[at // 2 % 2]};" for at in range(pack))
    code = (
        f"{{ .reg .pred ones; setp.eq.f32 ones, ${factors[0]}, 1.0;"
        f"setp.eq.and.f32 ones, ${factors[1]}, 1.0, ones; vote.sync.all.pred ones, ones, -1;"
        f"@ones bra.uni SKIP; {products} SKIP: }}"
    )
    return code, ",".join(["=f"] * pack + [*map(str, range(pack))] + ["f"] * pack)


@gluon.jit
def _start_values(state: gl.tuple, ring: gl.tuple, V: gl.constexpr) -> gl.tensor:
    weights, total, decay, _, _, taken = state
    PACK: gl.constexpr = V.key_dim // 2
    factors = gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None]
    total = gl.inline_asm_elementwise(
        _unless_all_ones(PACK)[0],
        _unless_all_ones(PACK)[1],
        [total, factors],
        gl.float32,
        False,
        PACK,
    )
    weights = gl.convert_layout(weights.to(ring[0].dtype), _operand_layout(V.key_dim))
    return warpgroup_mma(weights, _await_tile(ring, taken), total, is_async=True)


@gluon.jit
def _next_tile(
    state: gl.tuple,
    q: gl.tuple,
    rings: gl.tuple,
    limits: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Score the next tile, and weigh the values of the one before."""
    _, _, _, row_max, row_sum, taken = state
    scores = _start_scores(q, rings, taken + 1, V)
    total = _start_values(state, rings[1], V)
    scores = warpgroup_mma_wait(1, deps=[scores])
    weights, row_max, row_sum, decay = _softmax(scores, row_max, row_sum, limits, scale, V)
    # This wait is a loop, which keeps ptxas from moving the next one before the softmax.
    _await_tile(rings[1], taken)
    total = warpgroup_mma_wait(0, deps=[total])
    _free_keys(rings, taken + 1, V)
    _free_tile(rings[1], taken)
    return weights, total, decay, row_max, row_sum, taken + 1


@gluon.jit
def _attend(
    work: gl.tuple, tensors: gl.tuple, rings: gl.tuple, HALF: gl.constexpr, V: gl.constexpr
) -> None:
    items, programs = work
    queries, sinks, out, lse, scales, positions, scale = tensors
    SCORES: gl.constexpr = _mma_layout(V.keys)
    taken = 0
    if programs == 0:
        return
    ahead = gl.minimum(program_at(0), programs - 1)
    following = load_item(items, ahead, V)
    next_queries = _load_queries(queries, following, ahead % V.blocks, HALF, V)
    for turn in range(_turns(programs)):
        item, block = following, ahead % V.blocks
        ahead = gl.minimum(program_at(turn + 1), programs - 1)
        following = load_item(items, ahead, V)
        first, count, _, begin, end, part = item
        q = (
            gl.convert_layout(next_queries[0].to(rings[0][0].dtype), _operand_layout(V.keys)),
            gl.convert_layout(next_queries[1].to(rings[0][0].dtype), _operand_layout(V.keys)),
        )
        tokens = _rows(item, block, HALF, SCORES, V)[0]
        least = gl.load(positions + first) if V.page > 0 else end - count
        limits = gl.minimum((tokens - first).to(gl.int32) + least, end - 1)
        total = gl.zeros([GROUP_ROWS, V.key_dim], gl.float32, _mma_layout(V.key_dim))
        row_max = gl.full([GROUP_ROWS], -INF, gl.float32, gl.SliceLayout(1, SCORES))
        row_sum = gl.zeros_like(row_max)
        if sinks is not None:
            _, own_heads, has_head = _rows(item, block, HALF, SCORES, V)
            row_max = gl.load(sinks + own_heads, has_head, 0.0) * LOG2_E
            row_sum = gl.full_like(row_max, 1.0)
        if V.page == 0:  # noqa: SIM102 (this test is made while compiling, the next is not)
            if part == _RESUME:
                total, row_max = _earlier_result(out, lse, item, block, HALF, V)
                row_sum = gl.full_like(row_max, 1.0)

        # From the last keys to the first, so that the tiles that need a mask come first.
        tiles = gl.cdiv(end - begin, V.keys)
        start = begin + (tiles - 1) * V.keys
        scores = warpgroup_mma_wait(0, deps=[_start_scores(q, rings, taken, V)])
        _free_keys(rings, taken, V)
        weights, row_max, row_sum, decay = _softmax(
            scores, row_max, row_sum, limits - start, scale, V
        )
        if start + V.keys > end:
            _clear_unwritten(_await_tile(rings[1], taken), end - start, V)
        decay = decay if V.page == 0 else gl.full_like(row_max, 1.0)  # zeros need none
        state = (weights, total, decay, row_max, row_sum, taken)
        unmasked = gl.minimum(tiles - 1, gl.maximum(least + 1 - begin, 0) // V.keys)
        for back in range(1, tiles - unmasked):
            state = _next_tile(state, q, rings, limits - (start - back * V.keys), scale, V)
        if V.window > 0:  # the oldest tiles need a mask too
            behind = gl.maximum(least + count - V.window - begin, 0)
            edge = gl.minimum(gl.cdiv(behind, V.keys), unmasked)
            unmasked -= edge
        for _ in range(unmasked):
            state = _next_tile(state, q, rings, None, scale, V)
        if V.window > 0:
            for back in range(edge):
                oldest = begin + (edge - 1 - back) * V.keys
                state = _next_tile(state, q, rings, limits - oldest, scale, V)
        next_queries = _load_queries(queries, following, ahead % V.blocks, HALF, V)
        total = warpgroup_mma_wait(0, deps=[_start_values(state, rings[1], V)])
        _, _, _, row_max, row_sum, taken = state
        _free_tile(rings[1], taken)
        taken += 1

        if scales is None:
            total = _scaled(total, 1.0 / row_sum)
        else:
            code_scales = gl.maximum(gl.max(gl.abs(total), 1), SMALLEST_AMAX) / 448.0
            total = _scaled(total, 1.0 / code_scales)
            owners, heads, exists = _rows(item, block, HALF, _mma_layout(V.key_dim), V)
            code_scales /= gl.convert_layout(row_sum, code_scales.type.layout)
            gl.store(scales + owners * V.heads + heads, code_scales, exists)
        result = gl.convert_layout(total.to(out.dtype.element_ty), _memory_layout(V.key_dim))
        target, live = _result_pointers(out, item, block, HALF, V)
        gl.store(target, result, live)


@gluon.jit
def _result_pointers(
    out: gl.tensor, item: gl.tuple, block: gl.tensor, HALF: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    return _row_pointers(out, item, block, V.all_heads * V.key_dim, V.key_dim, V.key_dim, HALF, V)


@gluon.jit
def _earlier_result(
    out: gl.tensor,
    lse: gl.tensor,
    item: gl.tuple,
    block: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    source, live = _result_pointers(out, item, block, HALF, V)
    total = gl.convert_layout(gl.load(source, live, 0.0), _mma_layout(V.key_dim))
    tokens, heads, exists = _rows(item, block, HALF, _mma_layout(V.keys), V)
    return total.to(gl.float32), gl.load(lse + tokens * V.all_heads + heads, exists, 0.0)


@gluon.jit
def _clear_unwritten(tile: gl.tensor, written: gl.tensor, V: gl.constexpr) -> None:
    """The lines past the end may hold another request's NaN. Both groups write the same zeros."""
    LAYOUT: gl.constexpr = _memory_layout(V.key_dim)
    lines = gl.arange(0, V.keys, gl.SliceLayout(1, LAYOUT))
    tile.store(gl.where(lines[:, None] < written, tile.load(LAYOUT), 0.0))
    fence_async_shared()
    thread_barrier()


@gluon.jit
def _buffers(
    KIND: gl.constexpr, SIZE: gl.constexpr, DIM: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """SIZE buffers, and the barriers that say when each is full."""
    return shared_tiles(KIND, SIZE, V.keys, DIM), barriers(SIZE, 1)


@gluon.jit
def _ring(KIND: gl.constexpr, DIM: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Buffers, with barriers that also say when both groups are done with each."""
    tiles, full = _buffers(KIND, STAGES, DIM, V)
    return tiles, full, barriers(STAGES, 2)


# The arguments are those of `tiled_flash`. Grid: at most one program for each SM.
@gluon.jit(do_not_specialize=["row_pages"])
def pipelined_flash(
    queries: gl.tensor,
    rope_queries: gl.tensor,
    keys: gl.tensor,
    rope_keys: gl.tensor,
    values: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scales: gl.tensor,
    items: gl.tensor,
    used: gl.tensor,
    positions: gl.tensor,
    page_table: gl.tensor,
    row_pages: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    KIND: gl.constexpr = gl.float16 if V.halved else keys.dtype
    rings = _ring(KIND, V.key_dim, V), _ring(KIND, V.key_dim, V)  # type: tuple
    if V.rope_dim > 0:
        rings += (_ring(KIND, V.rope_dim, V),)
    work = (items, gl.load(used) * V.blocks)
    await_inputs(OVERLAP)
    tensors = ((queries, rope_queries), sinks, out, lse, scales, positions, scale)
    sources = (keys, rope_keys, values, page_table, row_pages)
    arrivals = rings
    if V.halved:
        arrivals = (
            _buffers(keys.dtype, FP8_STAGES, V.key_dim, V),
            _buffers(keys.dtype, FP8_STAGES, V.key_dim, V),
        )
    gl.warp_specialize(
        [
            (_attend, (work, tensors, rings, gl.constexpr(0), V)),
            (_attend, (work, tensors, rings, gl.constexpr(1), V)),
            (_copy_keys, (work, sources, arrivals, rings, V)),
        ],
        [4, 4 if V.halved else 1],
        [224, 56] if V.halved else [232, 40],
    )
