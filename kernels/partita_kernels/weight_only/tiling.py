"""Tile sizes, by rules taken from H100 searches. `Tiles.tma` stands for `hopper.py`."""

import math

import torch

from partita_kernels.activation.reference import halves
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gpu import current_gpu
from partita_kernels.operands import Matrix, cdiv, next_power_of_2
from partita_kernels.weight_only import vector
from partita_kernels.weight_only.layout import BITS, CHUNK, inputs_of

PIPELINED_ROWS = 64  # of weights in one MMA
MOST_SPLITS, LEAST_SPLIT_INPUTS = 8, 512
UNEVEN_LOADS = 1.5  # a busy expert's tokens, against the mean
# By a tile's tokens and its MMAs a chunk: the inputs of a step, and the stages.
# Two such programs fit in an SM.
_STEPS = {
    (16, 1): (256, 6),
    (16, 2): (256, 3),
    (32, 1): (256, 4),
    (32, 2): (256, 3),
    (64, 2): (256, 2),
    (128, 1): (128, 3),
    (128, 2): (128, 2),
}


def suits_pipeline(weight: Matrix) -> bool:
    aligned = weight.dtype.itemsize == 2 and inputs_of(weight) % 8 == 0
    return current_gpu().gluon and aligned and vector.suits(weight)


def _tile_tokens(rows: float) -> int:
    return min(128, max(16, next_power_of_2(math.ceil(rows))))


def _pipelined(m: int, mmas: int, activation: str | None) -> Tiles:
    k, stages = _STEPS[m, mmas]
    return Tiles(m, mmas * PIPELINED_ROWS // halves(activation), k, 4, stages, tma=True)


def _portable(rows: float, weight: Matrix, activation: str | None) -> Tiles:
    """For about `rows` tokens a matrix. Weights are the tensor cores' first operand, and a warp
    has 16 rows of them: with more, their scales would pass through shared memory."""
    assert weight.packing
    if weight.dtype == torch.float32:
        return Tiles(16, 32, CHUNK, 2, 2)
    if rows <= 16:
        tiles = Tiles(16, 64, 128, 4, 6)
    elif rows <= 32 or (current_gpu().sm // 10 == 10 and halves(activation) == 2):
        # On a B200 each of a step's eight MMAs takes its own tensor memory.
        tiles = Tiles(32, 64, 128, 4, 5)
    elif rows <= 96 or not current_gpu().hopper:
        tiles = Tiles(64, 64, 128, 4, 4)
    else:
        tiles = Tiles(128, 64, 128, 4, 3)
    if 0 < weight.packing.group < tiles.k:  # several scales a step would go that way too
        tiles = tiles._replace(k=CHUNK, stages=tiles.stages + 2)
    k = min(tiles.k, max(CHUNK, next_power_of_2(weight.packing.inputs)))
    stage = 2 * k * tiles.m + k * tiles.n * halves(activation) * BITS[weight.packing.codes] // 8
    room = current_gpu().shared_bytes - 4 * tiles.m * tiles.n
    return tiles._replace(k=k, stages=min(tiles.stages, room // stage))


def dense_tiles(
    tokens: int, weight: Matrix, activation: str | None, splittable: bool, pipelined: bool
) -> Tiles:
    height, inputs, sms = len(weight.values), inputs_of(weight), current_gpu().sms
    if pipelined:
        m = _tile_tokens(tokens)
        few = cdiv(tokens, m) * height < 2 * PIPELINED_ROWS * sms
        narrow = few and halves(activation) == 1 and (m < 64 or not splittable)
        tiles = _pipelined(32 if narrow and m == 64 else m, 1 if narrow else 2, activation)
    else:
        tiles = _portable(tokens, weight, activation)
    programs = cdiv(tokens, tiles.m) * cdiv(height, tiles.n)
    most = max(1, min(MOST_SPLITS, inputs // LEAST_SPLIT_INPUTS)) if splittable else 1
    if not pipelined:
        return tiles._replace(splits=max(1, min(most, 2 * sms // programs)))

    def cost(splits: int) -> float:
        """An SM's work, plus that of adding the partials, in units of one unsplit program.

        A program that has its SM to itself is slow, and counts for more than one.
        """
        on_one_sm = max(1.25, cdiv(programs * splits, sms))
        return on_one_sm / splits + (2 * splits if splits > 1 else 1) * tokens / inputs

    return tiles._replace(splits=min(range(1, most + 1), key=cost))


def expert_tiles(pairs: int, gate_up: Matrix, down: Matrix, activation: str) -> tuple[Tiles, Tiles]:
    rows = pairs / len(gate_up.values)
    if suits_pipeline(gate_up) and suits_pipeline(down):
        # A half-empty tile costs less than a full one.
        m = 64 if 32 < rows <= 80 else _tile_tokens(UNEVEN_LOADS * rows)
        return _pipelined(m, 2, activation), _pipelined(m, 2, None)
    rows *= UNEVEN_LOADS
    return _portable(rows, gate_up, activation), _portable(rows, down, None)
