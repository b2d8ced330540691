"""The scan of `chunked.py` on Hopper: four warps fetch the next chunks while four multiply.

A prefill's chunks follow one another, so any wait for memory would add to every one of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from partita_kernels.gluon import FLAT, async_load, barriers
from partita_kernels.launch import await_inputs
from partita_kernels.recurrent.chunked import DECAY, FACTORS, KEY, LASTING, QUERY
from partita_kernels.recurrent.paging import PLACE, load_entry, locate

CHUNK, KEY_DIM, STAGES = gl.constexpr(64), gl.constexpr(128), gl.constexpr(3)
TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
COLUMNS = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


@gluon.jit
def _item(item: gl.tensor, prefills: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A prefill's row, first token and length, and the head and first value of a tile."""
    TILES: gl.constexpr = V.heads * V.value_blocks
    row, first, count, _ = load_entry(prefills, item // TILES)
    return row, first, count, item % TILES // V.value_blocks, item % V.value_blocks * CHUNK


@gluon.jit
def _copy(tile: gl.tensor, first: gl.tensor, STRIDE: gl.constexpr, count: gl.tensor) -> None:
    """Rows from `count` on become zeros."""
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, LINES))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LINES))[None, :]
    async_load(tile, first + (rows * STRIDE + columns), rows < count, ".cg")


@gluon.jit
def _fetch(work: gl.tuple, sources: gl.tuple, ring: gl.tuple, V: gl.constexpr) -> None:
    queries, keys, values, scores, solved, factors, tokens = sources
    wide, square, vectors, full, free = ring
    lanes, step = gl.arange(0, FACTORS * CHUNK, gl.BlockedLayout([1], [32], [4], [0])), 0
    for item in range(gl.program_id(0), work[0], gl.num_programs(0)):
        _, first, count, head, first_value = _item(item, work[1], V)
        for start in range(0, count, CHUNK):
            at, token, left = step % STAGES, first + start, count - start
            key_at = token * V.stride + head // V.sharing * KEY_DIM
            value_at = token * V.stride + head * V.value_dim + first_value
            line = (token * V.heads + head) * CHUNK
            mbarrier.wait(free.index(at), (step // STAGES & 1) ^ 1)
            _copy(wide.index(2 * at), queries + key_at, V.stride, left)
            _copy(wide.index(2 * at + 1), keys + key_at, V.stride, left)
            _copy(square.index(3 * at), values + value_at, V.stride, left)
            _copy(square.index(3 * at + 1), scores + line, V.heads * CHUNK, left)
            _copy(square.index(3 * at + 2), solved + line, V.heads * CHUNK, left)
            kinds = lanes // CHUNK
            own = gl.where(kinds == DECAY, 0, lanes % CHUNK)
            source = factors + (head * FACTORS + kinds) * tokens + token + own
            async_load(vectors.index(at), source, own < left)
            async_copy.mbarrier_arrive(full.index(at), increment_count=False)
            step += 1


@gluon.jit
def _left(values: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values.to(gl.bfloat16), gl.DotOperandLayout(0, SUMS, 2))


@gluon.jit
def _start(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    unread = gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE)
    return warpgroup_mma(left, right.permute((1, 0)), unread, use_acc=False, is_async=True)


@gluon.jit
def _factor(vectors: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    return vectors.slice(KIND * CHUNK, CHUNK).load(gl.SliceLayout(0, SQUARE))[None, :]


@gluon.jit
def _scan_chunk(state: gl.tensor, at: gl.tensor, ring: gl.tuple) -> gl.tuple:
    """The next state, and the results as [values, tokens]."""
    wide, square, vectors = ring[0], ring[1], ring[2].index(at)
    keys, narrow = wide.index(2 * at + 1), _left(state, SQUARE)
    knowing, reading = _start(narrow, keys), _start(narrow, wide.index(2 * at))
    state *= vectors.slice(DECAY * CHUNK, CHUNK).load(gl.SliceLayout(1, STATE))[:, None]
    values = square.index(3 * at).permute((1, 0)).load(SQUARE)
    known, result, _ = warpgroup_mma_wait(0, deps=[knowing, reading, narrow])
    errors = _left(values.to(gl.float32) - known * _factor(vectors, KEY), SQUARE)
    writing = _start(errors, square.index(3 * at + 2))
    result *= _factor(vectors, QUERY)
    written, _errors = warpgroup_mma_wait(0, deps=[writing, errors])
    seen, lasting = _left(written, SQUARE), _left(written * _factor(vectors, LASTING), STATE)
    adding = warpgroup_mma(seen, square.index(3 * at + 1).permute((1, 0)), result, is_async=True)
    keeping = warpgroup_mma(lasting, keys, state, is_async=True)
    return warpgroup_mma_wait(0, deps=[keeping, adding, seen, lasting])[:2]


@gluon.jit
def _multiply(
    work: gl.tuple, out: gl.tensor, place: gl.tuple, ring: gl.tuple, V: gl.constexpr
) -> None:
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, STATE))[:, None]
    offsets = rows * KEY_DIM + gl.arange(0, KEY_DIM, gl.SliceLayout(0, STATE))[None, :]
    lanes = gl.arange(0, CHUNK, gl.SliceLayout(0, COLUMNS))[None, :]
    targets = (
        lanes * (V.heads * V.value_dim) + gl.arange(0, CHUNK, gl.SliceLayout(1, COLUMNS))[:, None]
    )
    step = 0
    for item in range(gl.program_id(0), work[0], gl.num_programs(0)):
        row, first, count, head, first_value = _item(item, work[1], V)
        tile = head * V.value_dim + first_value
        stored = locate(place, row, tile * KEY_DIM, offsets, offsets >= 0, V)
        state = gl.load(stored).to(gl.float32)
        for start in range(0, count, CHUNK):
            at = step % STAGES
            mbarrier.wait(ring[3].index(at), step // STAGES & 1)
            state, result = _scan_chunk(state, at, ring)
            mbarrier.arrive(ring[4].index(at))
            lines = out + (first + start) * (V.heads * V.value_dim) + tile + targets
            gl.store(
                lines, gl.convert_layout(result.to(gl.bfloat16), COLUMNS), start + lanes < count
            )
            step += 1
        gl.store(stored, state)


# As `chunked._scan_chunks`, for the delta rule in bfloat16, with keys of KEY_DIM and whole tiles
# of values. Grid: at most one program for each SM.
@gluon.jit(do_not_specialize=["tokens", *PLACE])
def pipelined_scan(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    scores: gl.tensor,
    solved: gl.tensor,
    factors: gl.tensor,
    out: gl.tensor,
    prefills: gl.tensor,
    lengths: gl.tensor,
    tokens: gl.tensor,
    slab: gl.tensor,
    table: gl.tensor,
    pages: gl.tensor,
    first_plane: gl.tensor,
    offset: gl.tensor,
    V: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    ring = (
        gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, CHUNK, KEY_DIM], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [3 * STAGES, CHUNK, CHUNK], TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, FACTORS * CHUNK], FLAT),
        barriers(STAGES, 4 * 32),  # full: each copying thread
        barriers(STAGES, 1),  # free
    )
    await_inputs(OVERLAP)
    work = (gl.load(lengths) * (V.heads * V.value_blocks), prefills)
    sources = (queries, keys, values, scores, solved, factors, tokens)
    place = (slab, table, pages, first_plane, offset)
    gl.warp_specialize(
        [(_multiply, (work, out, place, ring, V)), (_fetch, (work, sources, ring, V))], [4], [96]
    )
