"""What a worker compiles, and how."""

import contextvars
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from framework.tuning.gemms import Gemm
from framework.tuning.packed import PackedGemm
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gpu import Gpu
from partita_kernels.launch import precompiling


class Job(Struct, frozen=True):
    gemm: Gemm | PackedGemm
    tokens: int
    tiles: Tiles
    gpu: Gpu


def compile_kernels(launches: Callable[[], object]) -> list[Any]:
    def precompile() -> list[Any]:
        with precompiling() as kernels:
            launches()
        return kernels

    # After a failed compilation Triton stays in its background mode, so give it its own context.
    return contextvars.copy_context().run(precompile)
