"""The GPU that kernels are sized for, and the version of Triton that compiles them."""

import functools
from typing import Any, NamedTuple

import torch
import triton

TRITON = ".".join(triton.__version__.split(".")[:2])
# Gluon is experimental and changes between releases, so each is tried before it is listed.
GLUON_RELEASES = ("3.6", "3.8", "3.9")


class Gpu(NamedTuple):
    sm: int  # its compute capability
    sms: int  # streaming multiprocessors
    shared_bytes: int  # the most that one program may use
    bytes_a_cycle: float  # from memory, in a cycle of the SMs' clock

    @property
    def hopper(self) -> bool:
        """Or newer: it has TMA and dependent launches."""
        return self.sm >= 90

    @property
    def large_shared_memory(self) -> bool:
        """Whether it has room for deep pipelines of large tiles, as an A100 does."""
        return self.shared_bytes >= 160 << 10

    @property
    def gluon(self) -> bool:
        """Whether our kernels in Gluon can run. The interpreter cannot run them."""
        return self.sm == 90 and TRITON in GLUON_RELEASES and not triton.knobs.runtime.interpret


# The A100, A10, L40S, H100, B200 and RTX 5090, for compiling without them.
STAND_INS = {
    80: Gpu(80, 108, 163 << 10, 1446),
    86: Gpu(86, 72, 99 << 10, 354),
    89: Gpu(89, 142, 99 << 10, 343),
    90: Gpu(90, 132, 227 << 10, 1693),
    100: Gpu(100, 148, 227 << 10, 3900),
    120: Gpu(120, 170, 99 << 10, 744),
}
_assumed: Gpu | None = None


def assume(gpu: Gpu) -> None:
    global _assumed
    _assumed = gpu
    current_gpu.cache_clear()


@functools.cache
def current_gpu() -> Gpu:
    """Without one, an H100 stands in, so the interpreter runs the same tiles."""
    if _assumed or not torch.cuda.is_available():
        return _assumed or STAND_INS[90]
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    bandwidth = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    return Gpu(
        sm=10 * gpu.major + gpu.minor,
        sms=gpu.multi_processor_count,
        shared_bytes=gpu.shared_memory_per_block_optin,
        bytes_a_cycle=bandwidth / gpu.clock_rate,
    )
