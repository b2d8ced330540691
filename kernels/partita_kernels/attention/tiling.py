"""Tile sizes for attention: from searches on an H100, cut down to what the GPU holds."""

from typing import NamedTuple

from partita_kernels.attention.interface import AttentionShape, StepShape
from partita_kernels.attention.work_list import LEAST_EXPANDING
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import padded_width

SPLIT_PREFILL_TOKENS = 512  # a larger step fills the GPU with whole tiles
MOST_SUMS = 128  # accumulators a thread
RESERVED_BYTES = 4096  # of shared memory, for barriers and reductions


class Tiles(NamedTuple):
    rows: int  # (token, head) pairs a program
    keys: int
    warps: int
    stages: int
    peel: bool = False  # a loop without masks for the keys that the first query sees
    tma: bool = False
    pipelined: bool = False  # run `hopper.py` or `hopper_latent.py` where it can

    def tokens(self, group: int) -> int:
        """Tokens in one item, when `group` query heads share a key head."""
        return max(1, self.rows // group)


class Tiling(NamedTuple):
    narrow: Tiles  # for decodes
    wide: Tiles  # for many tokens against cached keys
    new: Tiles  # under MLA, for a prefill's expanded keys
    narrow_programs: int  # about how many each launch's keys are cut for
    wide_programs: int
    wide_prefixes: bool = False  # whether wide tiles take the decodes' shared prefixes


class _Widths(NamedTuple):
    """A head's channels in a tile."""

    key: int
    value: int
    value_is_key: bool = False


def _cached_widths(attention_shape: AttentionShape) -> _Widths:
    width = padded_width(attention_shape.head_dim)
    if attention_shape.latent:
        return _Widths(width + padded_width(attention_shape.rope_dim), width, value_is_key=True)
    return _Widths(width, width)


def _expanded_widths(attention_shape: AttentionShape) -> _Widths:
    key = padded_width(attention_shape.plain_dim) + padded_width(attention_shape.rope_dim)
    return _Widths(key, padded_width(attention_shape.value_dim))


def _fits(tiles: Tiles, widths: _Widths, itemsize: int) -> bool:
    gpu = current_gpu()
    staged = widths.key + (0 if widths.value_is_key else widths.value)
    values = tiles.stages * tiles.keys * staged + tiles.rows * widths.key
    if gpu.sm == 100 and tiles.rows >= 64:
        if widths.value > 256:  # the sums would not fit in tensor memory
            return False
        values += 2 * tiles.keys * widths.value + tiles.rows * tiles.keys
    in_registers = tiles.rows * widths.value <= MOST_SUMS * 32 * tiles.warps
    return in_registers and values * itemsize <= gpu.shared_bytes - RESERVED_BYTES


def fitted(tiles: Tiles, attention_shape: AttentionShape, expanded: bool = False) -> Tiles:
    """The nearest tiles that this GPU's shared memory and registers hold."""
    widths = _expanded_widths(attention_shape) if expanded else _cached_widths(attention_shape)
    if attention_shape.dtype.itemsize == 4:  # no tensor cores
        tiles = Tiles(16, 16 if widths.key > 128 else 32, 4, 2)
    elif tiles.rows * widths.value > MOST_SUMS * 32 * tiles.warps:
        tiles = tiles._replace(warps=8)
    limits = [("stages", 2), ("rows", 64), ("keys", 32), ("rows", 32), ("rows", 16), ("keys", 16)]
    for name, most in (*limits, ("stages", 1)):
        if _fits(tiles, widths, attention_shape.dtype.itemsize):
            break
        tiles = tiles._replace(**{name: min(most, getattr(tiles, name))})
    return tiles


def choose_tiling(attention_shape: AttentionShape, shape: StepShape) -> Tiling:
    tiling = _preferred(attention_shape, shape)
    return tiling._replace(
        narrow=fitted(tiling.narrow, attention_shape),
        wide=fitted(tiling.wide, attention_shape),
        new=fitted(tiling.new, attention_shape, expanded=attention_shape.latent),
    )


def _pipelines_latents(attention_shape: AttentionShape) -> bool:
    usual = attention_shape.head_dim in (256, 512) and attention_shape.rope_dim == 64
    in_16_bits = attention_shape.dtype.itemsize == 2 and not attention_shape.fp8
    return current_gpu().gluon and usual and in_16_bits


def _for_latents(attention_shape: AttentionShape, tokens: int, new: Tiles) -> Tiling:
    """Under `top_k`, no step's size may change the narrow tiles, or a token's bits would."""
    gpu, heads, dense = current_gpu(), attention_shape.heads, attention_shape.top_k is None
    usual = _expanded_widths(attention_shape)[:2] == (192, 128)
    if gpu.gluon and usual and tokens >= LEAST_EXPANDING:
        new = Tiles(128, 64, 8, 3, peel=True, tma=True, pipelined=True)
    wide = Tiles(64, 64, 8, 2)
    alone = dense and tokens == 1 and heads <= 16  # the pipeline takes 1 us longer to start
    if _pipelines_latents(attention_shape) and not alone:
        wide = wide._replace(pipelined=True)
        # Half the rows start sooner, but many decodes would read a shared prefix more often.
        halved = heads <= 32 and not (dense and tokens > 8)
        return Tiling(wide._replace(rows=32) if halved else wide, wide, new, gpu.sms, gpu.sms)
    narrow = wide if heads >= 64 else Tiles(16, 64, 4, 2)
    return Tiling(narrow, wide, new, 2 * gpu.sms, max(1, gpu.sms - 16), tokens > 8)


def _preferred(attention_shape: AttentionShape, shape: StepShape) -> Tiling:
    gpu, long = current_gpu(), shape.tokens > 2048
    prefill = Tiles(64, 64, 4, 2, peel=True, tma=True)
    if attention_shape.latent:
        new = Tiles(128, 64, 8, 3, peel=True) if long else prefill
        return _for_latents(attention_shape, shape.tokens, new)
    whole = shape.tokens > SPLIT_PREFILL_TOKENS
    pipelined = gpu.gluon and attention_shape.head_dim in (64, 128) and whole
    if 128 < attention_shape.head_dim <= 256:
        prefill = Tiles(128, 64, 8, 2, peel=True, tma=True) if gpu.sm == 90 else prefill
        return Tiling(Tiles(16, 64, 4, 3), prefill, prefill, 3 * gpu.sms, gpu.sms)
    if pipelined or (long and attention_shape.head_dim <= 128):
        warps = 4 if gpu.sm == 90 else 8  # elsewhere the operands take registers too
        prefill = Tiles(128, 64, warps, 3, peel=True, tma=True, pipelined=pipelined)
    if attention_shape.fp8 and attention_shape.head_dim <= 128 and shape.tokens > 2:
        # Half the bytes leave half the time, and a single warp waits at no barrier.
        return Tiling(Tiles(16, 32, 1, 5), prefill, prefill, 8 * gpu.sms, gpu.sms)
    # A narrow tile holds four such tokens at most, so it would read a shared prefix many times.
    group = attention_shape.heads // attention_shape.kv_heads
    prefixes = group >= 4 and shape.mixed and 8 < shape.tokens <= SPLIT_PREFILL_TOKENS
    narrow, programs = Tiles(16, 64, 4, 3), 4 * gpu.sms
    if group >= 8 and shape.tokens > 8:
        narrow, programs = Tiles(16, 64, 2, 3), gpu.sms * 11 // 4
    return Tiling(narrow, prefill, prefill, programs, gpu.sms * (3 if prefixes else 1), prefixes)
