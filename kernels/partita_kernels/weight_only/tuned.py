"""Tuned tables for these kernels, and the limits that any of their tiles must keep to."""

from partita_kernels.gemm.shape import GemmShape, Role
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import MOST_SUMS, power_of_two, tables_in_use
from partita_kernels.gpu import current_gpu
from partita_kernels.operands import Matrix
from partita_kernels.weight_only.layout import BITS, CHUNK
from partita_kernels.weight_only.tiling import PIPELINED_ROWS


def tuned(role: Role, tokens: int, choices: int, weight: Matrix, rules: Tiles) -> Tiles:
    shape, tables = GemmShape.of(role, weight, choices), tables_in_use()
    if (wanted := tables.find(shape, weight, tokens, rules)) is None:
        return rules
    if (tiles := runnable(wanted, shape, weight, rules)) != _within_rules(wanted, shape, rules):
        tables.misfits.add(shape)
    return tiles


def _within_rules(tiles: Tiles, shape: GemmShape, rules: Tiles) -> Tiles:
    """Only the rules know where the pipeline (`tma`) can run. The experts' two GEMMs take it
    together, and then share one sorting of their rows into tiles."""
    if shape.experts:
        return tiles._replace(m=rules.m if rules.tma else tiles.m, tma=rules.tma)
    return tiles._replace(tma=tiles.tma and rules.tma)


def runnable(tiles: Tiles, shape: GemmShape, weight: Matrix, rules: Tiles) -> Tiles:
    """The nearest tiles that compile and fit on this GPU, whatever a table asks for."""
    assert weight.packing
    tiles, halves, size = _within_rules(tiles, shape, rules), 1 + shape.gated, weight.dtype.itemsize
    widest = 32 if size == 4 else 128
    m, k = power_of_two(tiles.m, 16, widest), power_of_two(tiles.k, CHUNK, 4 * CHUNK)
    warps = 4 if tiles.tma else power_of_two(tiles.warps, 2, 8)
    if tiles.tma:  # one MMA a chunk, or two
        n = power_of_two(tiles.n, PIPELINED_ROWS, 2 * PIPELINED_ROWS // halves)
    else:
        n = power_of_two(tiles.n, 16, min(widest, MOST_SUMS * 32 * warps // (m * halves)))
    room = current_gpu().shared_bytes - 2048 - (0 if tiles.tma else 4 * m * n)
    by_input = size * m + n * halves * BITS[weight.packing.codes] // 8
    while k > CHUNK and 2 * k * by_input > room:
        k //= 2
    # The pipeline may wait for the next buffer before it frees one, so one alone would hang.
    stages = max(1 + tiles.tma, min(tiles.stages, 8, room // (k * by_input)))
    splits = min(tiles.splits, 8) if shape.role == "terms" else 1
    return Tiles(m, n, k, warps, stages, min(tiles.band, 64), tma=tiles.tma, splits=max(1, splits))
