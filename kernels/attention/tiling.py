"""Tile sizes for attention, from searches on an H100."""

from typing import NamedTuple

from kernels.attention.flash import Tiles
from kernels.attention.interface import Geometry, Shape
from kernels.launch import chip


class Tiling(NamedTuple):
    decode: Tiles
    prefill: Tiles  # under MLA, for the step's own keys, expanded
    cached: Tiles  # under MLA, for a prefill's earlier keys, in the latent space
    decode_programs: int  # how many a step's decodes are cut into


def choose_tiling(geometry: Geometry, shape: Shape) -> Tiling:
    processors = chip().processors
    if geometry.dtype.itemsize == 4 or chip().shared_bytes < 200 * 1024:
        small = Tiles(16, 16 if geometry.head_dim > 128 else 32, 4, 2)
        prefill = Tiles(64, 32, 4, 2, peel=True) if geometry.dtype.itemsize == 2 else small
        return Tiling(small, prefill, small, 2 * processors)
    prefill = Tiles(64, 64, 4, 2, peel=True, tma=True)
    if geometry.latent:
        if shape.tokens > 2048:
            prefill = Tiles(128, 64, 8, 3, peel=True)
        wide = Tiles(64, 64, 8, 2)
        decode = wide if geometry.heads >= 64 else Tiles(16, 32 if shape.tokens <= 8 else 64, 4, 2)
        return Tiling(decode, prefill, wide, 2 * processors)
    if shape.tokens > 2048 and geometry.head_dim <= 128:
        prefill = Tiles(128, 64, 4, 3, peel=True, tma=True)
    return Tiling(Tiles(16, 64, 4, 3), prefill, prefill, 4 * processors)
