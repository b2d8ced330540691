"""What a worker compiles."""

from msgspec import Struct

from framework.tuning.gemms import Gemm
from framework.tuning.packed import PackedGemm
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gpu import Gpu


class Job(Struct, frozen=True):
    gemm: Gemm | PackedGemm
    tokens: int
    tiles: Tiles
    gpu: Gpu
