"""The recurrence a chunk at a time, on tensor cores.

One kernel makes, for all chunks at once, whatever does not depend on the state. The other takes a
prefill's chunks in turn, with the state in its registers.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import sigmoid
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch
from partita_kernels.recurrent.interface import Decay, States, Tokens, Work, chunk_tokens
from partita_kernels.recurrent.paging import PLACE, load_entry, place_of
from partita_kernels.recurrent.tokenwise import L2_EPS, Heads, heads_of, softplus, state_tile

# A token's factors: on what its query and its key read from the chunk's first state, on what it
# leaves in the last, and the whole chunk's decay.
QUERY, KEY, LASTING, DECAY, FACTORS = map(tl.constexpr, range(5))
PREPARING_PROGRAMS = 8  # for each SM


@dataclass(frozen=True)
class _Chunks(Heads):
    chunk: int
    levels: int  # its logarithm
    stages: int
    precision: str  # of float32 matmuls


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if b.dtype == tl.bfloat16:
        return tl.dot(a.to(tl.bfloat16), b, total)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=V.precision)


@triton.jit
def _inverse(lower: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Of 1 + lower, by diagonal blocks that double. A series of powers would lose every digit
    where keys repeat. No entry exceeds 1, so float16 holds them as well as TF32 would."""
    KIND: tl.constexpr = tl.float32 if V.precision == "ieee" else tl.float16
    rows, columns = tl.arange(0, V.chunk)[:, None], tl.arange(0, V.chunk)[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(KIND)
    negated = (-lower).to(KIND)
    for level in range(1, V.levels):
        joining = tl.where(apart >> level == 1, negated, 0.0).to(KIND)
        half = tl.dot(joining, inverse, input_precision=V.precision).to(KIND)
        inverse += tl.dot(inverse, half, input_precision=V.precision).to(KIND)
    return inverse.to(tl.float32)


# For each token and head, over the tokens of its chunk:
#
#   scores   [tokens, heads, chunk]    how much of what each one wrote it reads
#   solved   [tokens, heads, chunk]    how much of each one's error it writes; delta rule only
#   factors  [heads, FACTORS, tokens]  float32
#
# Grid: any (programs,).
@triton.jit(do_not_specialize=["tokens"])
def _prepare_chunks(
    queries: tl.tensor,
    keys: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    scores: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    chunks: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    lanes, columns = tl.arange(0, V.chunk), tl.arange(0, V.key_width)[None, :]
    for item in range(tl.program_id(0), tl.load(lengths + 1) * V.heads, tl.num_programs(0)):
        head = item % V.heads
        _, first, count, _ = load_entry(chunks, item // V.heads)
        own, live = first + lanes, lanes < count
        at = own[:, None] * V.stride + head // V.sharing * V.key_dim + columns
        inside = live[:, None] & (columns < V.key_dim)
        q, k = tl.load(queries + at, inside, 0.0), tl.load(keys + at, inside, 0.0)
        raw = tl.load(steps + own * V.step_stride + head, live, 0.0).to(tl.float32)
        step = tl.where(live, softplus(raw + tl.load(step_bias + head)), 0.0)
        logs = -tl.exp(tl.load(log_rates + head)) * tl.cumsum(step, 0)
        last = tl.sum(tl.where(lanes == V.chunk - 1, logs, 0.0))
        between = tl.exp(tl.minimum(logs[:, None] - logs[None, :], 0.0))
        between = tl.where(lanes[:, None] >= lanes[None, :], between, 0.0)
        lines = (own[:, None] * V.heads + head) * V.chunk + lanes[None, :]
        own_factors = factors + head * FACTORS * tokens + own
        if betas is None:
            reads, writes = tl.full((V.chunk,), 1.0, tl.float32), step
        else:
            wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
            reads = tl.rsqrt((tl.sum(wide_q * wide_q, 1) + L2_EPS) * V.key_dim)
            writes = tl.rsqrt(tl.sum(wide_k * wide_k, 1) + L2_EPS)
            beta = sigmoid(tl.load(betas + own * V.step_stride + head, live, 0.0).to(tl.float32))
            overlaps = _dot(k, tl.trans(k), None, V) * (beta * writes)[:, None] * writes[None, :]
            lower = tl.where(lanes[:, None] > lanes[None, :], overlaps * between, 0.0)
            tl.store(solved + lines, _inverse(lower, V) * beta[None, :], live[:, None])
            tl.store(own_factors + KEY * tokens, writes * tl.exp(logs), live)
        seen = _dot(q, tl.trans(k), None, V) * reads[:, None] * writes[None, :] * between
        tl.store(scores + lines, seen, live[:, None])
        tl.store(own_factors + QUERY * tokens, reads * tl.exp(logs), live)
        tl.store(own_factors + LASTING * tokens, writes * tl.exp(last - logs), live)
        tl.store(own_factors + DECAY * tokens, tl.exp(last), lanes == 0)


# As `reference.scan`, for the prefills. Values and results are [value_block, chunk], so that the
# state is the left operand of every matmul and stays in registers.
#
# Grid: any (programs,).
@triton.jit(do_not_specialize=["tokens", *PLACE])
def _scan_chunks(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    skip: tl.tensor,
    scores: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    prefills: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    slab: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    first_plane: tl.tensor,
    offset: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    TILES: tl.constexpr = V.heads * V.value_blocks
    await_inputs(OVERLAP)
    place = slab, table, pages, first_plane, offset
    lanes, columns = tl.arange(0, V.chunk), tl.arange(0, V.key_width)[None, :]
    for item in range(tl.program_id(0), tl.load(lengths) * TILES, tl.num_programs(0)):
        head, first_row = item % TILES // V.value_blocks, item % V.value_blocks * V.value_block
        row, first, count, _ = load_entry(prefills, item // TILES)
        stored, inside = state_tile(place, row, head, first_row, V)
        state = tl.load(stored, inside, 0.0).to(tl.float32)
        rows = first_row + tl.arange(0, V.value_block)[:, None]
        own_factors = factors + head * FACTORS * tokens
        for start in tl.range(0, count, V.chunk, num_stages=V.stages):
            own, live = first + start + lanes, start + lanes < count
            at = own[:, None] * V.stride + head // V.sharing * V.key_dim + columns
            in_keys = live[:, None] & (columns < V.key_dim)
            in_values = live[None, :] & (rows < V.value_dim)
            q, k = tl.load(queries + at, in_keys, 0.0), tl.load(keys + at, in_keys, 0.0)
            v = tl.load(
                values + own[None, :] * V.stride + head * V.value_dim + rows, in_values, 0.0
            )
            lines = (own[:, None] * V.heads + head) * V.chunk + lanes[None, :]
            written = v.to(tl.float32)
            if solved is not None:
                known = _dot(state, tl.trans(k), None, V)
                errors = written - known * tl.load(own_factors + KEY * tokens + own, live, 0.0)
                mixing = tl.load(solved + lines, live[:, None], 0.0)
                written = _dot(errors, tl.trans(mixing), None, V)
            result = _dot(state, tl.trans(q), None, V)
            result *= tl.load(own_factors + QUERY * tokens + own, live, 0.0)
            result = _dot(written, tl.trans(tl.load(scores + lines, live[:, None], 0.0)), result, V)
            if skip is not None:
                result += tl.load(skip + head) * v.to(tl.float32)
            tl.store(out + (own[None, :] * V.heads + head) * V.value_dim + rows, result, in_values)
            written *= tl.load(own_factors + LASTING * tokens + own, live, 0.0)
            state *= tl.load(own_factors + DECAY * tokens + first + start)
            state = _dot(written, k, state, V)
        tl.store(stored, state, inside)


def scan_chunks(x: Tokens, decay: Decay, states: States, work: Work, out: Tensor) -> None:
    assert work.prefills is not None and work.chunks is not None
    gpu, tokens, chunk = current_gpu(), len(out), chunk_tokens(out.dtype)
    narrow = out.dtype == torch.bfloat16
    heads = heads_of(x, states, chunk)
    stage_bytes = 2 * chunk * (3 * heads["key_width"] + 3 * chunk)
    variant = _Chunks(
        **heads,
        chunk=chunk,
        stages=max(1, min(3, gpu.shared_bytes // (stage_bytes + 4096))) if narrow else 1,
        levels=chunk.bit_length() - 1,
        precision="ieee" if out.dtype == torch.float32 else "tf32",
    )
    scores = out.new_empty(tokens, variant.heads, chunk, dtype=None if narrow else torch.float32)
    solved = None if x.betas is None else torch.empty_like(scores)
    factors = out.new_empty(variant.heads, FACTORS.value, tokens, dtype=torch.float32)
    launch(
        _prepare_chunks,
        (min(len(work.chunks) * variant.heads, PREPARING_PROGRAMS * gpu.sms),),
        *(x.queries, x.keys, x.steps, x.betas, decay.log_rates, decay.step_bias),
        *(scores, solved, factors, work.chunks, work.lengths, tokens, variant),
        num_stages=1,
    )
    items = len(work.prefills) * variant.heads * variant.value_blocks
    rest = (scores, solved, factors, out, work.prefills, work.lengths, tokens, *place_of(states))
    usual = narrow and variant.key_dim == 128 and variant.value_dim % chunk == 0
    if gpu.gluon and usual and variant.whole_tiles and solved is not None and decay.skip is None:
        from partita_kernels.recurrent.hopper import pipelined_scan  # only some Tritons can

        operands = (*x[:3], *rest, variant)
        return launch(pipelined_scan, (min(items, gpu.sms),), *operands, num_warps=4, maxnreg=168)
    grid = (min(items, 4 * gpu.sms),)
    launch(_scan_chunks, grid, *x[:3], decay.skip, *rest, variant, num_stages=1)
