"""The causal convolution in front of a recurrence."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import sigmoid
from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import cdiv
from partita_kernels.recurrent.interface import States, Work, chunk_tokens
from partita_kernels.recurrent.paging import PLACE, load_entry, locate, paging_of, place_of

SPARE_CHUNKS = 32


@dataclass(frozen=True)
class _Variant:
    channels: int
    stride: int  # of the input's rows
    taps: int
    tokens: int  # in a tile
    stages: int
    block: int  # channels a program
    planes: int
    plane_width: int
    block_pages: int
    whole_tiles: bool


@triton.jit
def _with_history(
    inputs: tl.tuple, history: tl.tuple, tokens: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Each tap's inputs, with those from before a sequence's first token filled in."""
    filled = ()  # type: tuple
    for tap in tl.static_range(V.taps):
        own = inputs[tap]
        for age in tl.static_range(tap, V.taps - 1):
            own = tl.where(tokens + tap == age, history[age], own)
        filled += (own,)
    return filled


@triton.jit
def _convolve_entry(
    entry: tl.tuple, tensors: tl.tuple, place: tl.tuple, V: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    PAST: tl.constexpr = V.taps - 1
    row, first, count, kept = entry
    x, weight, bias, out = tensors
    base, lanes = tl.program_id(1) * V.block, tl.arange(0, V.block)[None, :]
    channels, inside = base + lanes, base + lanes < V.channels
    places, history, factors = (), (), ()  # type: tuple, tuple, tuple
    for age in tl.static_range(PAST):
        places += (locate(place, row, age * V.channels + base, lanes, inside, V),)
        history += (tl.load(places[age], inside & (kept >= 0), 0.0),)
    for tap in tl.static_range(V.taps):
        factors += (tl.load(weight + tap * V.channels + channels, inside, 0.0),)
    await_inputs(OVERLAP)
    x += first * V.stride + channels
    latest = ()  # type: tuple
    for age in tl.static_range(PAST):
        source = kept - PAST + age
        value = tl.load(x + source.to(tl.int64) * V.stride, inside & (source >= 0), 0.0)
        for later in tl.static_range(age + 1, PAST):
            value = tl.where(kept + age == later, history[later], value)
        latest += (value,)
    for start in tl.range(0, count, V.tokens, num_stages=V.stages):
        tokens = start + tl.arange(0, V.tokens)[:, None]
        live = inside & (tokens < count)
        total = tl.zeros((V.tokens, V.block), tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
        inputs = ()  # type: tuple
        for tap in tl.static_range(V.taps):
            sources = tokens + tap - PAST
            exists = live & ((sources >= 0) | (kept < 0))
            inputs += (tl.load(x + sources * V.stride, exists, 0.0),)
        if (kept >= 0) & (start < PAST):
            inputs = _with_history(inputs, history, tokens, V)
        for tap in tl.static_range(V.taps):
            total = tl.fma(inputs[tap].to(tl.float32), factors[tap], total)
        tl.store(out + (first + tokens) * V.channels + channels, total * sigmoid(total), live)
    if kept > 0:
        tl.debug_barrier()  # other threads may still read what this replaces
        for age in tl.static_range(PAST):
            tl.store(places[age], latest[age], inside)


# As `reference.convolve`, for a list of decodes or of chunks.
#
# Grid: (any, cdiv(channels, block)). Only a sequence's first entry reads its history, and
# that one also writes it, so programs never race. The history is read before `await_inputs`.
# Every token adds its taps in one order.
@triton.jit(do_not_specialize=["length", *PLACE])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    length: tl.tensor,
    slab: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    first_plane: tl.tensor,
    offset: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    place = slab, table, pages, first_plane, offset
    for index in tl.range(tl.program_id(0), length, tl.num_programs(0), disable_licm=True):
        entry = load_entry(entries, index)
        if entry[2] > 0:
            _convolve_entry(entry, (x, weight, bias, out), place, V, OVERLAP)
    await_inputs(OVERLAP)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: States, work: Work) -> Tensor:
    assert x.stride(1) == 1 and weight.is_contiguous() and history.slab.dtype == x.dtype
    taps, channels = weight.shape
    out = x.new_empty(x.shape)
    for entries, tokens, block, stages in ((work.decodes, 1, 512, 1), (work.chunks, 8, 256, 3)):
        if entries is None:
            continue
        # The list has room for a ragged chunk of every sequence, and few steps hold so many.
        usual = len(entries) if tokens == 1 else len(x) // chunk_tokens(x.dtype) + SPARE_CHUNKS
        paging = paging_of(history, block, channels)
        launch(
            _convolve,
            (min(len(entries), usual), cdiv(channels, block)),
            *(x, weight, bias, out, entries, len(entries), *place_of(history)),
            _Variant(channels, x.stride(0), taps, tokens, stages, block, **paging),
            num_stages=1,
        )
    return out
