"""MLA in the latent space on Hopper: `tiled.py`'s kernel with its pipeline written out, in Gluon.

Four warps gather the keys, from pages of any size. Two groups of four warps take half of a tile's
rows each. Their products are transposed, with keys or channels along the tensor cores' 64 rows, so
a decode of few heads needs only one group.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.attention.hopper_rows import program_at, rows_of
from partita_kernels.attention.items import load_item
from partita_kernels.attention.tiled import INF, LOG2_E
from partita_kernels.gluon import async_load, barriers, shared_tiles, thread_barrier
from partita_kernels.launch import await_inputs

STAGES = gl.constexpr(2)  # with the queries, these fill the shared memory
COPY_REGISTERS = 56
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # of copies


@gluon.constexpr_function
def _products(rows: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, rows // 2, 16])


@gluon.constexpr_function
def _registers(rows: int) -> int:
    """Of a thread that multiplies. What a small tile leaves lets the next kernels start early."""
    return 32 + 3 * rows


def most_registers(rows: int) -> int:
    """The mean over a program's threads."""
    return (2 * _registers(rows) + COPY_REGISTERS) // 3


@gluon.jit
def _item_at(work: gl.tuple, turn: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """It has no tokens once the list has ended."""
    items, programs, _ = work
    program = program_at(turn)
    item = load_item(items, gl.maximum(gl.minimum(program, programs - 1), 0), V)
    return item[0], gl.where(program < programs, item[1], 0), item[2], item[3], item[4], item[5]


@gluon.jit
def _keys_end(work: gl.tuple, item: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """Where an item's keys end, even if the host knew only a bound."""
    if V.loose:
        tokens = gl.arange(0, V.rows, gl.SliceLayout(0, LINES))
        last = gl.max(gl.load(work[2] + item[0] + tokens, tokens < item[1], 0), 0)
        return gl.minimum(item[4], last + 1)
    else:
        return item[4]


@gluon.jit
def _gather(tile: gl.tensor, lines: gl.tensor, live: gl.tensor) -> None:
    """The lines that are not `live` become zeros."""
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LINES))
    async_load(tile, lines[:, None] + channels[None, :], live[:, None], ".cg")


@gluon.jit
def _copy_keys(
    work: gl.tuple, item: gl.tuple, sources: gl.tuple, ring: gl.tuple, V: gl.constexpr
) -> None:
    keys, rope_keys, page_table, row_pages = sources
    tiles, full, _, free = ring
    lanes = gl.arange(0, V.keys, gl.SliceLayout(1, LINES))
    turn, copied = 0, 0
    while item[1] > 0:
        following, end = _item_at(work, turn + 1, V), _keys_end(work, item, V)
        pages = page_table + item[2].to(gl.int64) * row_pages
        for start in range(item[3], end, V.keys):
            places, at = start + lanes, copied % STAGES
            written = places < end  # the lines past it may hold another request's NaN
            page = gl.load(pages + places // V.page, written, 0)
            lines = page.to(gl.int64) * V.page + places % V.page
            mbarrier.wait(free.index(at), (copied // STAGES & 1) ^ 1)
            _gather(tiles[0].index(at), keys + lines * V.key_stride, written)
            _gather(tiles[1].index(at), rope_keys + lines * V.rope_stride, written)
            async_copy.mbarrier_arrive(full.index(at), increment_count=False)
            copied += 1
        turn, item = turn + 1, following


@gluon.jit
def _rows(
    item: gl.tuple, block: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    return rows_of(item, block, HALF * V.rows // 2 + gl.arange(0, V.rows // 2, LAYOUT), V)


@gluon.jit
def _copy_queries(
    queries: gl.tuple,
    tiles: gl.tuple,
    item: gl.tuple,
    block: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
) -> None:
    tokens, heads, live = _rows(item, block, HALF, gl.SliceLayout(1, LINES), V)
    offsets = tokens * V.query_token_stride + heads * V.query_head_stride
    _gather(tiles[0].index(HALF), queries[0] + offsets, live)
    lines = tokens * V.all_heads + heads
    _gather(tiles[1].index(HALF), queries[1] + lines * V.rope_dim, live)
    async_copy.commit_group()


@gluon.jit
def _await_keys(ring: gl.tuple, taken: gl.tensor, HALF: gl.constexpr) -> None:
    """The second group waits for the first one's scores, so one multiplies while one weighs."""
    mbarrier.wait(ring[1 + HALF].index(taken % STAGES), taken // STAGES & 1)


@gluon.jit
def _scores(
    keys: gl.tuple, at: gl.tensor, queries: gl.tuple, own: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """[keys, rows]"""
    scores = gl.zeros([V.keys, V.rows // 2], gl.float32, _products(V.rows))
    for PART in gl.static_range(len(keys)):
        operands = keys[PART].index(at), queries[PART].index(own).permute((1, 0))
        scores = warpgroup_mma(*operands, scores, use_acc=PART > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _store(
    total: gl.tensor,
    row_lse: gl.tensor,
    rows: gl.tuple,
    part: gl.tensor,
    outputs: gl.tuple,
    V: gl.constexpr,
) -> None:
    tokens, heads, live = rows
    out, lse, part_out, part_lse, first_parts = outputs
    channels = gl.arange(0, V.key_dim, gl.SliceLayout(1, _products(V.rows)))[:, None]
    if part_out is not None and part >= 0:
        slots = (gl.load(first_parts + tokens) + part).to(gl.int64) * V.heads + heads
        gl.store((part_out + slots * V.key_dim)[None, :] + channels, total, live[None, :])
        gl.store(part_lse + slots, row_lse, live)
    else:
        lines = tokens * V.all_heads + heads
        gl.store((out + lines * V.key_dim)[None, :] + channels, total, live[None, :])
        if lse is not None:
            gl.store(lse + lines, row_lse, live)


@gluon.jit
def _run_item(
    job: gl.tuple, tensors: gl.tuple, shared: gl.tuple, HALF: gl.constexpr, V: gl.constexpr
) -> None:
    item, block, end, taken = job
    queries, sinks, positions, scale, outputs = tensors
    ring, query_tiles, weight_tiles = shared
    keys, _, scored, free = ring
    PRODUCTS: gl.constexpr = _products(V.rows)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, PRODUCTS)
    _copy_queries(queries, query_tiles, item, block, HALF, V)
    tokens, heads, live = _rows(item, block, HALF, BY_ROW, V)
    limits = gl.minimum(gl.load(positions + tokens), end - 1)
    sink = gl.full([V.rows // 2], -INF, gl.float32, BY_ROW)
    if sinks is not None:  # once for a token: in its only item, or in its first part
        sink = gl.load(sinks + heads, live & (item[5] <= 0), -INF) * LOG2_E
    lanes, weight_tile = gl.arange(0, V.keys, gl.SliceLayout(1, PRODUCTS)), weight_tiles.index(HALF)
    # Each thread sums its own weights, so that a tile needs only the maximum from the others.
    row_max, sums = sink, ((lanes == 0)[:, None] & (sink > -INF)[None, :]).to(gl.float32)
    total = gl.zeros([V.key_dim, V.rows // 2], gl.float32, PRODUCTS)
    async_copy.wait_group(0)
    for start in range(item[3], end, V.keys):
        at = taken % STAGES
        _await_keys(ring, taken, HALF)
        fence_async_shared()
        thread_barrier()
        # This is HALF. As a constant, ptxas would hold every product's address, and spill.
        own = HALF + (start >> 31)
        scores = _scores(keys, at, query_tiles, own, V) * scale
        if HALF == 0:
            mbarrier.arrive(scored.index(at))
        scores = gl.where((start + lanes)[:, None] <= limits[None, :], scores, -INF)
        new_max = gl.maximum(row_max, gl.max(scores, 0))
        base = gl.where(new_max > -INF, new_max, 0.0)
        weights, decay = gl.exp2(scores - base[None, :]), gl.exp2(row_max - base)[None, :]
        weight_tile.store(weights.to(weight_tile.dtype))
        row_max, sums, total = new_max, sums * decay + weights, total * decay
        fence_async_shared()
        thread_barrier()
        values = keys[0].index(at).permute((1, 0))
        total = warpgroup_mma(values, weight_tile, total, is_async=True)
        total = warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(free.index(at))
        taken += 1
    row_sum = gl.sum(sums, 0)
    total *= (1.0 / gl.where(row_sum == 0, 1.0, row_sum))[None, :]
    rows = _rows(item, block, HALF, BY_ROW, V)  # made again, to spare the loop their registers
    _store(total, row_max + gl.log2(row_sum), rows, item[5], outputs, V)


@gluon.jit
def _attend(
    work: gl.tuple,
    item: gl.tuple,
    tensors: gl.tuple,
    shared: gl.tuple,
    HALF: gl.constexpr,
    V: gl.constexpr,
) -> None:
    ring = shared[0]
    turn, taken = 0, 0
    while item[1] > 0:
        following, end = _item_at(work, turn + 1, V), _keys_end(work, item, V)
        tiles = gl.cdiv(gl.maximum(end - item[3], 0), V.keys)
        if item[1] * V.tile_heads > HALF * V.rows // 2:
            _run_item((item, program_at(turn) % V.blocks, end, taken), tensors, shared, HALF, V)
        else:
            for skipped in range(taken, taken + tiles):
                _await_keys(ring, skipped, HALF)
                mbarrier.arrive(ring[3].index(skipped % STAGES))
        turn, taken, item = turn + 1, taken + tiles, following


@gluon.jit
def _buffers(KIND: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, V: gl.constexpr) -> Any:
    """For the main part of keys or queries, and for their rope part."""
    return shared_tiles(KIND, COUNT, ROWS, V.key_dim), shared_tiles(KIND, COUNT, ROWS, V.rope_dim)


# The arguments are those of `tiled_flash`, with the list's length as `most`.
# Grid: at most one program for each SM.
@gluon.jit(do_not_specialize=["most", "row_pages"])
def pipelined_latent(
    queries: gl.tensor,
    rope_queries: gl.tensor,
    keys: gl.tensor,
    rope_keys: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    part_out: gl.tensor,
    part_lse: gl.tensor,
    first_parts: gl.tensor,
    most: gl.tensor,
    items: gl.tensor,
    used: gl.tensor,
    positions: gl.tensor,
    page_table: gl.tensor,
    row_pages: gl.tensor,
    scale: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    KIND: gl.constexpr = keys.dtype.element_ty
    key_tiles, query_tiles = _buffers(KIND, STAGES, V.keys, V), _buffers(KIND, 2, V.rows // 2, V)
    # A tile is full once each copying thread is done, then scored, and free after both groups.
    ring = (key_tiles, barriers(STAGES, 128), barriers(STAGES, 1), barriers(STAGES, 2))
    shared = (ring, query_tiles, shared_tiles(KIND, 2, V.keys, V.rows // 2))
    work = (items, (most if used is None else gl.load(used)) * V.blocks, positions)
    outputs = (out, lse, part_out, part_lse, first_parts)
    tensors = ((queries, rope_queries), sinks, positions, scale, outputs)
    first = _item_at(work, 0, V)  # the host wrote the list before the step began
    await_inputs(OVERLAP and not V.alongside)
    gl.warp_specialize(
        [
            (_copy_keys, (work, first, (keys, rope_keys, page_table, row_pages), ring, V)),
            (_attend, (work, first, tensors, shared, gl.constexpr(0), V)),
            (_attend, (work, first, tensors, shared, gl.constexpr(1), V)),
        ],
        [4, 4],
        [_registers(V.rows), _registers(V.rows)],
    )
    if V.alongside:  # noqa: SIM102 (this test is made while compiling, the next is not)
        if gl.program_id(0) == 0:  # whoever waits for us must find the other one done too
            await_inputs(OVERLAP)
