"""The tiles that lie one step from given ones, the likeliest gains first."""

import functools

from framework.tuning.gemms import Gemm
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import UNGROUPED_TOKENS


def _resized(tiles: Tiles, m: int, n: int, warps: int) -> Tiles:
    swap = tiles.swap if min(m, tiles.m) >= 64 and n >= 64 else m < 64 <= n
    return tiles._replace(m=m, n=n, warps=warps, swap=swap)


def is_plausible(gemm: Gemm, tokens: int, tiles: Tiles) -> bool:
    """Neither mostly padding, nor so low that weights are read many times over."""
    shape, rows = gemm.shape, gemm.rows(tokens)
    if shape.experts and tokens <= UNGROUPED_TOKENS:
        return tiles.m == 16
    tallest = max(32, 4 * rows) if shape.experts else max(16, 2 * rows)
    return min(64, rows / 4) <= tiles.m <= tallest and tiles.n < max(32, 2 * shape.outputs)


@functools.cache
def neighbours(gemm: Gemm, tokens: int, tiles: Tiles) -> list[Tiles]:
    change = tiles._replace
    m, n, k, warps, stages = tiles[:5]
    many = gemm.rows(tokens) >= 128  # bound by arithmetic, not by reading weights
    taller = [_resized(tiles, 2 * m, n, 8 if m >= 64 else warps), _resized(tiles, 2 * m, n, warps)]
    lower = [_resized(tiles, m // 2, n, min(warps, 4))]
    moves = [
        change(splits=2 * tiles.splits),  # these two need no new GEMM kernel
        change(splits=tiles.splits // 2),
        *(taller if many else lower),
        _resized(tiles, m, 2 * n, warps),
        change(stages=stages + 1),
        change(stages=max(2, stages - 1)),
        change(span=4 if tiles.span == 1 else 1),
        _resized(tiles, m, 2 * n, 8),
        change(tma=not tiles.tma),
        change(k=2 * k),
        _resized(tiles, m, n // 2, min(warps, 4)),
        change(swap=not tiles.swap and n >= 64),
        *(lower if many else taller),
        change(stages=stages + 2),
        change(warps=4 if warps == 8 else 2 * warps),
    ]
    if tiles.span > 1:
        moves += [change(span=2 * tiles.span), change(span=tiles.span // 2)]
    if many:
        moves += [change(band=band) for band in (1, 8, 32)]
    if k > 64:
        moves.append(change(k=k // 2, stages=stages + 2))
    fitted = dict.fromkeys(gemm.runnable(move, tokens) for move in moves)
    return [each for each in fitted if each != tiles and is_plausible(gemm, tokens, each)]
