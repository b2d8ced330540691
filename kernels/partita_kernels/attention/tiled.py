"""Attention on any GPU: a tile of queries against a range of keys, with an online softmax.

Prefill, split-KV decode, shared prefixes and both forms of MLA differ only in their work items
and in how the kernel is specialised, which `flash.py` decides.
"""

import math

import triton
import triton.language as tl

from partita_kernels.activation.fused import sigmoid
from partita_kernels.activation_quant.fused import store_quantized
from partita_kernels.attention.items import RESUME, load_item
from partita_kernels.launch import await_inputs, within

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))

_RESUME = tl.constexpr(RESUME)
_WIDEN_EVEN, _WIDEN_ODD = (
    tl.constexpr(
        "{ .reg .b32 t; .reg .b16 h<2>; prmt.b32 t, $1, 0, 0x3120; mov.b32 {h0, h1}, t;"
        f"cvt.rn.f16x2.e4m3x2 $0, h{half}; }}"
    )
    for half in range(2)
)


@triton.jit
def _load_keys(
    source: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    written: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    if V.tma:
        return source.load([line, column])
    else:
        channels = tl.arange(0, BLOCK)[None, :]
        pointers = source + line.to(tl.int64)[:, None] * STRIDE + column + channels
        if written is not None:
            return tl.load(pointers, within(written[:, None], channels, DIM), 0.0)
        elif DIM < BLOCK:
            return tl.load(pointers, channels < DIM, 0.0)
        else:
            return tl.load(pointers)


@triton.jit
def _weigh_pairs(weights: tl.tensor, pairs: tl.tensor, totals: tl.tuple) -> tl.tuple:
    """For the even channels and the odd ones. Only 16-bit words can be transposed as they load."""
    even = tl.inline_asm_elementwise(_WIDEN_EVEN, "=r,r", [pairs], tl.float16, True, 2)
    odd = tl.inline_asm_elementwise(_WIDEN_ODD, "=r,r", [pairs], tl.float16, True, 2)
    return tl.dot(weights, even, totals[0]), tl.dot(weights, odd, totals[1])


@triton.jit
def _attend_range(
    state: tl.tuple,
    asking: tl.tuple,
    cached: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    total, row_max, row_sum = state
    q, q_rope, limits, scale = asking
    keys, rope_keys, values, pages, kv_head = cached
    lanes = tl.arange(0, V.keys)
    column = kv_head * V.head_step
    for start in range(begin, end, V.keys):
        places = start + lanes
        written = places < end if MASKED else None
        if V.page == 0:
            line = start if V.tma else places
        elif V.page >= V.keys:
            line = (
                tl.load(pages + start // V.page) * V.kv_heads + kv_head
            ) * V.page + start % V.page
            if not V.tma:
                line += lanes
        else:
            page = tl.load(pages + places // V.page, places < end, 0)
            line = (page * V.kv_heads + kv_head) * V.page + places % V.page
        k = _load_keys(keys, line, column, written, V.key_stride, V.key_dim, V.key_block, V)
        k = k.to(q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if V.rope_dim > 0:
            k_rope = _load_keys(
                rope_keys, line, 0, written, V.rope_stride, V.rope_dim, V.rope_block, V
            )
            scores = tl.dot(q_rope, k_rope.to(q.dtype).T, scores, input_precision="ieee")
        if V.soft_cap > 0:
            capped = 2 * sigmoid(scores * (2 * scale / LOG2_E / V.soft_cap)) - 1
            scores = capped * (V.soft_cap * LOG2_E / scale)
        if MASKED:
            visible = places[None, :] <= tl.minimum(limits, end - 1)[:, None]
            if V.chunked:
                visible &= places[None, :] >= (limits // V.window * V.window)[:, None]
            elif V.window > 0:
                visible &= places[None, :] > limits[:, None] - V.window
            scores = tl.where(visible, scores, -INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        base = tl.where(new_max > -INF, new_max, 0.0) if MASKED else new_max
        weights = tl.exp2(scores * scale - base[:, None])
        decay = tl.exp2(row_max - base)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        weights = weights.to(q.dtype)
        if V.paired:
            words = values.to(tl.pointer_type(tl.int16))
            pairs = _load_keys(
                words, line, 0, written, V.key_stride // 2, V.value_dim // 2, V.value_block // 2, V
            )
            total = total[0] * decay[:, None], total[1] * decay[:, None]
            total = _weigh_pairs(weights, pairs, total)
        else:
            total *= decay[:, None]
            if values is None:
                v = k
            else:
                v = _load_keys(
                    values, line, column, written, V.key_stride, V.value_dim, V.value_block, V
                )
                v = v.to(q.dtype)
            if MASKED and V.tma:  # the lines past the end may hold another request's NaN
                v = tl.where((places < end)[:, None], v, 0.0)
            total = tl.dot(weights, v, total, input_precision="ieee")
    return total, row_max, row_sum


@triton.jit
def store_heads(
    values: tl.tensor,
    lines: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Write float32 [heads, padded DIM] to those `lines` of `Results`."""
    if scales is None:
        channels = tl.arange(0, values.shape[1])[None, :]
        places = out + lines[:, None] * DIM + channels
        tl.store(places, values, within(live[:, None], channels, DIM))
    else:
        store_quantized(values, lines, live, out, scales, DIM, "fp8")


@triton.jit
def _run_item(
    item: tl.tuple, block: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, V: tl.constexpr
) -> None:
    first, count, row, begin, end, part = item
    queries, rope_queries, keys, rope_keys, values, sinks = inputs[:6]
    positions, page_table, row_pages, scale = inputs[6:]
    out, lse, scales, part_out, part_lse, first_parts = outputs
    GROUP: tl.constexpr = V.heads // V.kv_heads
    BLOCKS: tl.constexpr = V.blocks // V.kv_heads
    kv_head, lanes = block // BLOCKS, tl.arange(0, V.rows)
    member = block % BLOCKS * V.tile_heads + lanes % V.tile_heads
    live = (lanes // V.tile_heads < count) & (member < GROUP)
    tokens, heads = first + tl.minimum(lanes // V.tile_heads, count - 1), kv_head * GROUP + member
    limits = tl.load(positions + tokens) if V.page > 0 else tokens + (end - first - count)
    if V.loose:
        end = tl.minimum(end, tl.max(limits) + 1)
    offsets = tokens.to(tl.int64) * V.query_token_stride + heads * V.query_head_stride
    columns = tl.arange(0, V.key_block)[None, :]
    asked = within(live[:, None], columns, V.key_dim)
    q = tl.load(queries + offsets[:, None] + columns, asked, 0.0)
    if V.halved:
        q = q.to(tl.float16)
    lines = tokens.to(tl.int64) * V.all_heads + heads
    q_rope = q  # not read without a rope part, and a tuple cannot hold None
    if V.rope_dim > 0:
        turned = tl.arange(0, V.rope_block)[None, :]
        source = rope_queries + (lines[:, None] * V.rope_dim + turned)
        q_rope = tl.load(source, within(live[:, None], turned, V.rope_dim), 0.0).to(q.dtype)

    channels = tl.arange(0, V.value_block)[None, :]
    total = tl.zeros((V.rows, V.value_block), tl.float32)
    row_max, row_sum = tl.full((V.rows,), -INF, tl.float32), tl.zeros((V.rows,), tl.float32)
    if V.page == 0:
        resumes = live & (part == _RESUME)
        held = within(resumes[:, None], channels, V.value_dim)
        earlier = tl.load(out + lines[:, None] * V.value_dim + channels, held, 0.0)
        total, row_max = earlier.to(tl.float32), tl.load(lse + lines, resumes, -INF)
        row_sum = resumes.to(tl.float32)
    if sinks is not None:  # once for a token: in its only item, or in its first part
        counted = live & (part <= 0)
        row_max, row_sum = tl.load(sinks + heads, counted, -INF) * LOG2_E, counted.to(tl.float32)
    if V.paired:
        total = (tl.zeros((V.rows, V.value_block // 2), tl.float32),) * 2
    state = (total, row_max, row_sum)
    pages = page_table + row.to(tl.int64) * row_pages
    asking, cached = (q, q_rope, limits, scale), (keys, rope_keys, values, pages, kv_head)
    if V.window > 0:
        if V.loose:  # the host's first key may lie past the true one
            begin = tl.where(part <= 0, 0, begin)
        if V.chunked:
            oldest = tl.min(limits) // V.window * V.window
        else:
            oldest = tl.maximum(tl.min(limits) - V.window + 1, 0)
        begin = tl.maximum(begin, oldest // V.keys * V.keys)
    elif V.peel:
        least = tl.load(positions + first) if V.page > 0 else end - count
        middle = begin + tl.maximum(tl.minimum(end, least + 1) - begin, 0) // V.keys * V.keys
        state = _attend_range(state, asking, cached, begin, middle, MASKED=False, V=V)
        begin = middle
    total, row_max, row_sum = _attend_range(state, asking, cached, begin, end, MASKED=True, V=V)

    if V.paired:
        total = tl.interleave(total[0], total[1])
    total *= (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    if part_out is not None and part >= 0:
        slots = (tl.load(first_parts + tokens) + part).to(tl.int64) * V.heads + heads
        stored = within(live[:, None], channels, V.value_dim)
        tl.store(part_out + slots[:, None] * V.value_dim + channels, total, stored)
        tl.store(part_lse + slots, row_max + tl.log2(row_sum), live)
    else:
        store_heads(total, lines, live, out, scales, V.value_dim)
        if V.page > 0 and lse is not None:
            tl.store(lse + lines, row_max + tl.log2(row_sum), live)


# Run each work item for each block of query heads. Heads of any size are padded in registers.
# Offsets are int64.
#
#   queries      [T, heads, key_dim]  strided; rope_queries [T, heads, rope_dim] is contiguous
#   sinks        [heads]              float32, or None
#   positions    [T]                  a token sees keys up to its own position
#   first_parts  [T]                  where each token's partial results begin
#   used         [1]                  items in use; None if the grid covers the whole list
#
# Grid: (items * V.blocks,), or fewer programs that go round. With pages, an item's `begin` is a
# multiple of V.keys. The host wrote the lists before the step began, so they need no wait.
@triton.jit(do_not_specialize=["row_pages"])
def tiled_flash(
    queries: tl.tensor,
    rope_queries: tl.tensor,
    keys: tl.tensor,
    rope_keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scales: tl.tensor,
    part_out: tl.tensor,
    part_lse: tl.tensor,
    first_parts: tl.tensor,
    items: tl.tensor,
    used: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    inputs = (
        queries,
        rope_queries,
        keys,
        rope_keys,
        values,
        sinks,
        positions,
        page_table,
        row_pages,
        scale,
    )
    outputs = (out, lse, scales, part_out, part_lse, first_parts)
    if used is None:
        item = load_item(items, tl.program_id(0), V)
        await_inputs(OVERLAP and not V.alongside)
        if item[1] > 0:
            _run_item(item, tl.program_id(0) % V.blocks, inputs, outputs, V)
        if V.alongside:  # noqa: SIM102 (this test is made while compiling, the next is not)
            if tl.program_id(0) == 0:  # whoever waits for us must find the other one done too
                await_inputs(OVERLAP)
    else:
        programs = tl.load(used) * V.blocks
        await_inputs(OVERLAP)
        for program in tl.range(tl.program_id(0), programs, tl.num_programs(0), disable_licm=True):
            _run_item(load_item(items, program, V), program % V.blocks, inputs, outputs, V)
