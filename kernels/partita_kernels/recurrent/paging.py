"""How a kernel finds a row's state among the pool's pages."""

import math
from typing import Any

import triton
import triton.language as tl

from partita_kernels.recurrent.interface import States

# They differ between layers, or with the pool's size, and must not make a variant each.
PLACE = ["pages", "first_plane", "offset"]


def place_of(states: States) -> tuple[Any, ...]:
    """A kernel's arguments `slab`, `table` and those of PLACE."""
    slab = states.slab
    assert slab.is_contiguous() and states.table.is_contiguous()
    return slab, states.table, slab.shape[1], states.first, states.offset * slab.itemsize // 16


def paging_of(states: States, tile: int, run: int) -> dict[str, Any]:
    """A variant's fields, for tiles of `tile` values that are counted anew every `run` values."""
    planes, _, width = states.slab.shape
    return {
        "planes": planes,
        "plane_width": width,
        "block_pages": states.table.shape[1],
        "whole_tiles": math.prod(states.shape) <= width or run % tile == 0 == width % tile,
    }


@triton.jit
def locate(
    place: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    inner: tl.tensor,
    mask: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Pointers to the values `start + inner` of a row's flat state. `start` is a scalar."""
    slab, table, pages, first_plane, offset = place
    start += offset * (128 // slab.dtype.element_ty.primitive_bitwidth)
    table += row * V.block_pages
    # A remainder would hide from Triton that the pointers are aligned.
    if V.whole_tiles:
        skipped = start // V.plane_width
        page = tl.load(table + (first_plane + skipped) // V.planes)
    else:
        skipped = (start + inner) // V.plane_width
        page = tl.load(table + (first_plane + skipped) // V.planes, mask, 0)
    piece, within = first_plane + skipped, start - skipped * V.plane_width + inner
    return slab + ((piece % V.planes).to(tl.int64) * pages + page) * V.plane_width + within


@triton.jit
def load_entry(entries: tl.tensor, index: tl.tensor) -> tl.tuple:
    """One sequence or chunk of `Work`."""
    entry = entries + 4 * index
    return tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2), tl.load(entry + 3)
