"""Tile sizes for attention, from searches on an H100."""

from typing import NamedTuple

from kernels.attention.flash import Tiles
from kernels.attention.interface import Geometry, Shape
from kernels.launch import chip

SPLIT_PREFILL_TOKENS = 512  # a larger step fills the chip with whole tiles


class Tiling(NamedTuple):
    narrow: Tiles  # for decodes
    wide: Tiles  # for many tokens against cached keys
    new: Tiles  # under MLA, for a prefill's own keys, expanded
    narrow_programs: int  # about how many each launch's keys are cut for
    wide_programs: int
    wide_prefixes: bool = False  # whether wide tiles take the decodes' shared prefixes


def cramped_tiles(geometry: Geometry) -> Tiles | None:
    """For float32, and for chips with less shared memory than Hopper. None for the others."""
    if geometry.dtype.itemsize == 4 or chip().shared_bytes < 200 * 1024:
        return Tiles(16, 16 if geometry.head_dim > 128 else 32, 4, 2)
    return None


def choose_tiling(geometry: Geometry, shape: Shape) -> Tiling:
    processors, long = chip().processors, shape.tokens > 2048
    if small := cramped_tiles(geometry):
        large = Tiles(64, 32, 4, 2, peel=True) if geometry.dtype.itemsize == 2 else small
        wide, prefixes = small if geometry.latent else large, geometry.latent and shape.tokens > 8
        return Tiling(small, wide, large, 2 * processors, processors, prefixes)
    prefill = Tiles(64, 64, 4, 2, peel=True, tma=True)
    if geometry.latent:
        wide, new = Tiles(64, 64, 8, 2), Tiles(128, 64, 8, 3, peel=True) if long else prefill
        narrow = wide if geometry.heads >= 64 else Tiles(16, 64, 4, 2)
        return Tiling(narrow, wide, new, 2 * processors, processors - 16, shape.tokens > 8)
    pipelined = chip().gluon and geometry.head_dim in (64, 128) and shape.tokens > 1024
    if pipelined or (long and geometry.head_dim <= 128):
        prefill = Tiles(128, 64, 4, 3, peel=True, tma=True, pipelined=pipelined)
    # A narrow tile holds two such tokens at most, so it would read a shared prefix many times.
    if geometry.heads >= 8 * geometry.kv_heads and shape.tokens > 8:
        prefixes = shape.mixed and shape.tokens <= SPLIT_PREFILL_TOKENS
        programs = (processors * 11 // 4, processors * (3 if prefixes else 1))
        return Tiling(Tiles(16, 64, 2, 3), prefill, prefill, *programs, prefixes)
    return Tiling(Tiles(16, 64, 4, 3), prefill, prefill, 4 * processors, processors)
