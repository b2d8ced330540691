"""Compiling for a GPU that is not in use."""

import triton
from triton.backends.compiler import GPUTarget

from partita_kernels.gpu import Gpu, assume


class _Driver:
    """As much of a driver as compiling asks for."""

    def __init__(self, sm: int) -> None:
        self._target = GPUTarget("cuda", sm, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_for(gpu: Gpu) -> None:
    """From now on, this process can precompile launches for such a GPU, and make none."""
    assume(gpu)
    triton.runtime.driver.set_active(_Driver(gpu.sm))
