"""Tile sizes for dense and expert GEMMs: tuned tables, or rules taken from H100 searches.

In the rules, a tile's `k` is in bytes, until `fitted` turns it into inputs.
"""

from typing import Literal

from partita_kernels.gemm.shape import GemmShape, Role
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tuned import Tables
from partita_kernels.gpu import current_gpu
from partita_kernels.operands import GROUP, Matrix, cdiv, next_power_of_2

# What becomes of a dense GEMM. Only partials, precise or not, can be split along the inputs.
Kind = Literal["whole", "gated", "terms", "precise"]

UNGROUPED_TOKENS = 2  # so few tokens seldom share an expert: each choice is its own tile
SHORT_INPUT_BYTES = 256  # a GEMM this shallow is all prologue and epilogue
MOST_SUMS = 128  # accumulators a thread; beyond that registers spill, or ptxas gives up

_tables = Tables()


def use_tables(tables: Tables) -> Tables:
    """Set this process's tables, as one sets Triton's cache, and return the earlier ones."""
    global _tables
    earlier, _tables = _tables, tables
    return earlier


def tables_in_use() -> Tables:
    return _tables


def power_of_two(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << max(1, size).bit_length() - 1))


def runnable(tiles: Tiles, shape: GemmShape, weight: Matrix) -> Tiles:
    """The nearest tiles that compile and fit on this GPU, whatever a table asks for."""
    size, halves = weight.values.itemsize, 1 + shape.gated
    deepest = GROUP if weight.encoding == "fp8_group" else 512 // size
    m, n = (power_of_two(side, 16, 32 if size == 4 else 256) for side in tiles[:2])
    k = power_of_two(tiles.k, 32, min(deepest, next_power_of_2(shape.inputs)))
    warps = power_of_two(tiles.warps, 2, 8)
    while m * n * halves > MOST_SUMS * 32 * warps:
        if warps < 8:
            warps *= 2
        else:
            m, n = (m // 2, n) if m > n else (m, n // 2)
    span = min(tiles.span, 64) if shape.role == "experts_down" else 1
    # Results change layout through shared memory. With a span, the next loads are under way then.
    room = current_gpu().shared_bytes - 4096
    while 4 * m * n > room:
        m, n = (m // 2, n) if m > n else (m, n // 2)
    span = span if 8 * m * n <= room else 1
    room -= 4 * m * n * (span > 1)
    while k > 32 and 2 * (m + n * halves) * k * size > room:
        k //= 2
    stage = (m + n * halves) * (k * size + 4 * (weight.encoding == "fp8_group"))  # with scales
    stages = max(1, min(tiles.stages, 8, room // stage))
    splits = power_of_two(tiles.splits, 1, 8) if shape.role == "terms" else 1
    band, swap = min(tiles.band, 64), tiles.swap and size < 4
    return Tiles(m, n, k, warps, stages, band, swap=swap, tma=tiles.tma, splits=splits, span=span)


def _tuned(role: Role, tokens: int, choices: int, weight: Matrix, rules: Tiles) -> Tiles:
    shape = GemmShape.of(role, weight, choices)
    if (wanted := _tables.find(shape, weight, tokens, rules)) is None:
        return rules
    if (tiles := runnable(wanted, shape, weight)) != wanted:
        _tables.misfits.add(shape)
    return tiles


def fitted(tiles: Tiles, weight: Matrix, gated: bool) -> Tiles:
    """`tiles` cut down to the inputs, the blocks of scales, and this GPU's shared memory."""
    size, stages = weight.values.itemsize, tiles.stages
    k = min(tiles.k // size, max(32, next_power_of_2(weight.values.shape[-1])))
    if weight.encoding == "fp8_group" and k > GROUP:
        k, stages = GROUP, min(8, stages * k // GROUP)
    if size == 4:  # no tensor cores: wide tiles would not fit in registers
        tiles = tiles._replace(m=min(tiles.m, 32), n=min(tiles.n, 32), warps=4, swap=False)
    stage = (tiles.m + tiles.n * (1 + gated)) * k * size
    return tiles._replace(
        k=k, stages=max(1, min(stages, (current_gpu().shared_bytes - 2048) // stage))
    )


def _programs(tiles: Tiles, tokens: int, outputs: int) -> int:
    return cdiv(tokens, tiles.m) * cdiv(outputs, tiles.n)


def _dense_shape(tokens: int, outputs: int, weight: Matrix, kind: Kind) -> Tiles:
    wave, blocked = 2 * current_gpu().sms, weight.encoding == "fp8_group"
    if kind == "precise":
        if tokens <= 32:
            return Tiles(16, 16, 512, 2, 4)
        if tokens <= 768:
            return Tiles(64, 32, 256, 4, 4, tma=True)
        return Tiles(*((64, 128) if outputs % 128 == 0 else (128, 64)), 128, 4, 4, tma=True)
    if blocked and tokens <= 32:
        return Tiles(16 if tokens <= 16 else 32, 64, 128, 4, 6, swap=True, tma=True)
    if blocked and tokens <= 64:
        return Tiles(64, 32 if kind == "gated" else 64, 128, 4, 6, tma=True)
    if tokens <= 16:
        if kind != "terms" and outputs <= 16 * wave:
            return Tiles(16, 32, 256, 4, 6)
        return Tiles(16, 64, 256, 4, 4, swap=True, tma=kind != "terms")
    if tokens <= 32:
        return Tiles(32, 64, 256, 4, 4, swap=True, tma=True)
    if tokens <= 64 and kind == "whole" and outputs <= 16 * wave:
        return Tiles(64, 16, 256, 4, 5, tma=True)
    small, middle = Tiles(64, 64, 128, 4, 6, tma=True), Tiles(64, 128, 128, 4, 4, tma=True)
    if tokens <= 64 or _programs(small, tokens, outputs) <= wave // 2:
        return small._replace(k=256, stages=4)
    if kind == "gated":
        large = Tiles(128, 128, 128, 8, 4, tma=True)
        if weight.encoding == "plain" and _programs(large, tokens, outputs) >= 2 * wave:
            return large
        return (
            small._replace(stages=3 if tokens <= 128 else 4)
            if blocked
            else large._replace(n=64, stages=3)
        )
    if _programs(small, tokens, outputs) <= wave:
        return small
    if _programs(middle, tokens, outputs) <= wave:
        return middle
    if blocked and weight.values.shape[1] < 4096:
        return middle._replace(stages=3, band=32)
    return Tiles(128, 128, 128, 8 if blocked else 4, 3, tma=True)


def dense_rules(tokens: int, weight: Matrix, kind: Kind) -> Tiles | None:
    height, inputs = weight.values.shape
    outputs, gated = height // 2 if kind == "gated" else height, kind == "gated"
    if weight.encoding == "plain" and kind != "precise":
        small = weight.values.nbytes <= 8 << 20 and tokens <= 256
        if not (tokens <= 64 or small or (gated and tokens > 512)):
            return None
    tiles = fitted(_dense_shape(tokens, outputs, weight, kind), weight, gated)
    programs, sms, splits = _programs(tiles, tokens, outputs), current_gpu().sms, 1
    if kind in ("terms", "precise"):
        # The consumer reads every partial, so splitting pays less as tokens grow.
        most = 8 if tokens <= 16 or kind == "precise" else 4 if tokens <= 64 else 2
        splits = max(1, min(most, 2 * sms // programs, inputs * weight.values.itemsize // 512))
    if weight.encoding != "fp8_group" or tokens > 64:
        return tiles._replace(splits=1 << splits.bit_length() - 1)
    # Memory is the limit, so all programs run at once: a last few alone would leave it idle.
    room = current_gpu().shared_bytes // cdiv(programs * splits, sms) - 2048
    stages = max(3, room // ((tiles.m + tiles.n * (1 + gated)) * tiles.k))
    return tiles._replace(splits=splits, stages=min(tiles.stages, stages))


def _expert_shape(tokens: int, choices: int, weight: Matrix, gated: bool) -> Tiles:
    experts, _, inputs = weight.values.shape
    per_expert, blocked = tokens * choices / experts, weight.encoding == "fp8_group"
    if inputs * weight.values.itemsize <= SHORT_INPUT_BYTES and not gated:
        span = 1 if tokens <= UNGROUPED_TOKENS else 8
        if per_expert <= 12:
            return Tiles(16, 128, 128, 4, 3, swap=True, tma=True, span=span)
        return Tiles(
            64 if per_expert <= 96 or blocked else 128, 128, 128, 4, 3, tma=True, span=span
        )
    if tokens <= UNGROUPED_TOKENS:
        return Tiles(16, 32, 256, 4, 4) if gated else Tiles(16, 64, 256, 4, 4, swap=True)
    if per_expert <= 20:
        return Tiles(32, 64, 128, 4, 4, swap=True, tma=True)
    if gated:
        narrow = per_expert <= 96 or blocked
        return Tiles(64, 64, 128, 4, 4, tma=True) if narrow else Tiles(128, 64, 128, 8, 3, tma=True)
    return Tiles(64 if per_expert <= 96 or blocked else 128, 128, 128, 4, 3, tma=True)


def expert_rules(tokens: int, choices: int, weight: Matrix, gated: bool) -> Tiles:
    return fitted(_expert_shape(tokens, choices, weight, gated), weight, gated)


def dense_tiles(tokens: int, weight: Matrix, kind: Kind) -> Tiles | None:
    """None where cuBLAS is faster."""
    rules = dense_rules(tokens, weight, kind)
    if rules is None or kind == "precise" or weight.encoding == "plain":
        return rules
    return _tuned(kind, tokens, 0, weight, rules)


def expert_tiles(tokens: int, choices: int, weight: Matrix, gated: bool) -> Tiles:
    rules = expert_rules(tokens, choices, weight, gated)
    return _tuned("experts_up" if gated else "experts_down", tokens, choices, weight, rules)


def invariant_tiles(many_rows: bool, weight: Matrix, gated: bool) -> Tiles:
    """Both sizes use the same instructions and go through all inputs in order."""
    large = Tiles(128, 64 if gated else 128, 128, 8, 3, tma=True)
    return fitted(large if many_rows else Tiles(64, 64, 128, 4, 4, tma=True), weight, gated)
