"""Tile sizes for dense and expert products."""

import triton

from kernels.gemm.tile import Tiles
from kernels.launch import chip
from kernels.operands import GROUP, Matrix


def _fitted(tiles: Tiles, weight: Matrix, gated: bool) -> Tiles:
    """`tiles`, whose `k` is in bytes, cut down to the inputs and to this chip's shared memory."""
    size = weight.values.itemsize
    k = min(tiles.k // size, max(32, triton.next_power_of_2(weight.values.shape[-1])))
    if weight.encoding == "fp8_group":
        k = min(k, GROUP)
    stage = (tiles.m + tiles.n * (1 + gated)) * k * size
    return tiles._replace(k=k, stages=max(1, min(tiles.stages, chip().shared_bytes // stage)))


def dense_tiles(tokens: int, weight: Matrix, kind: str) -> Tiles | None:
    """None where cuBLAS is faster."""
    gated = kind == "gated"
    if weight.encoding == "plain" and kind != "precise" and tokens > 16:
        return None
    if tokens <= 16:
        return _fitted(Tiles(16, 32, 512, 4, 4), weight, gated)
    if tokens <= 256:
        return _fitted(Tiles(64, 64, 128, 4, 5, tma=True), weight, gated)
    return _fitted(Tiles(128, 64 if gated else 128, 128, 8, 3, tma=True), weight, gated)


def expert_tiles(pairs: int, weight: Matrix, gated: bool) -> Tiles:
    per_expert = pairs / len(weight.values)
    if per_expert <= 12:
        return _fitted(Tiles(16, 64, 128, 4, 4, swap=True), weight, gated)
    if per_expert <= 96:
        return _fitted(Tiles(64, 64 if gated else 128, 128, 4, 4, tma=True), weight, gated)
    return _fitted(Tiles(128, 64 if gated else 128, 128, 8, 3, tma=True), weight, gated)
