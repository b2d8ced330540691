"""Launching Triton kernels: overlapped on Hopper, and compiled ahead of time in parallel."""

import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITCallable

from partita_kernels.gpu import current_gpu
from partita_kernels.operands import next_power_of_2

TMEM_COLUMNS = 512

_requested: ContextVar[list[Any] | None] = ContextVar("requested", default=None)
_surveyed: ContextVar[set[tuple[Any, ...]] | None] = ContextVar("surveyed", default=None)
_invariant = ContextVar("invariant", default=False)


def _parse_in_turn() -> None:
    """Kernels compile in threads, where `ast.parse` fails at random (CPython's gh-106905)."""
    parse, lock = JITCallable.parse, threading.Lock()

    def parse_alone(kernel: JITCallable) -> Any:
        with lock:
            return parse(kernel)

    JITCallable.parse = parse_alone


if sys.version_info < (3, 11, 8):
    _parse_in_turn()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, EARLY: tl.constexpr = False) -> None:
    """Wait for the kernel before this one, then let the next one start its own prologue.

    Every program calls this before it writes, returns, or reads what a recent kernel wrote.

    With EARLY, the next kernel starts before the wait, which pays only if it fetches weights
    meanwhile. Several kernels may then be running at once. So what is read before the wait must
    have been written before the last kernel that waited without EARLY.
    """
    if OVERLAP and EARLY:
        gdc_launch_dependents()
        gdc_wait()
    elif OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1)


@triton.jit
def await_cycles(start: tl.tensor, cycles: tl.tensor) -> None:
    """Wait until `cycles` have passed since `clock` returned `start`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred waits; AGAIN: mov.u32 $0, %clock; sub.u32 $0, $0, $1;"
        "setp.lt.u32 waits, $0, $2; @waits nanosleep.u32 20; @waits bra AGAIN; }",
        "=&r,r,r", [start, cycles.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@functools.cache
class _Constants:
    """A frozen dataclass with each field marked as known while compiling, as shapes must be."""

    def __init__(self, variant: Any) -> None:
        self.__dict__ = {name: tl.constexpr(value) for name, value in vars(variant).items()}
        self._text = repr(variant)

    def __repr__(self) -> str:
        return self._text  # Triton's cache key


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, overlaps: bool = True, **options: Any
) -> None:
    """Launch a kernel whose last parameter is `OVERLAP`. The one before may be a dataclass."""
    if (families := _surveyed.get()) is not None:
        return families.add(_family(kernel, args))
    compiled = not triton.knobs.runtime.interpret
    if compiled and dataclasses.is_dataclass(args[-1]):
        args = (*args[:-1], _Constants(args[-1]))
    overlap = overlaps and compiled and current_gpu().hopper
    options |= {"OVERLAP": overlap, "launch_pdl": overlap, "enable_fp_fusion": True}
    requested = _requested.get()
    if requested is None:
        kernel[grid](*args, **options)
    else:
        requested.append(kernel.run(*args, grid=grid, warmup=True, **options))


def _family(kernel: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Variants of one family run the same code, and differ only in sizes."""
    fields = vars(args[-1]).values() if dataclasses.is_dataclass(args[-1]) else ()
    switches = (value for value in (*args, *fields) if isinstance(value, bool | str))
    return kernel.fn.__name__, *(value is None for value in args), *switches


def dry_run() -> bool:
    """Whether launches are only noted, and write nothing."""
    return _requested.get() is not None or _surveyed.get() is not None


@contextmanager
def survey() -> Iterator[set[tuple[Any, ...]]]:
    """Launch and compile nothing, but collect the families of the kernels that were asked for."""
    families: set[tuple[Any, ...]] = set()
    token = _surveyed.set(families)
    try:
        yield families
    finally:
        _surveyed.reset(token)


def set_batch_invariance(wanted: bool) -> None:
    """Whether this thread's launches add up each row in one order, whatever the batch's size."""
    _invariant.set(wanted)


def invariant() -> bool:
    return _invariant.get()


def starts_next_early(tokens: int) -> bool:
    """A small kernel's EARLY. With few tokens, the next GEMM gains by fetching weights sooner."""
    return tokens <= 64


def few_rows(tokens: int) -> bool:
    """Whether the rows are too few to fill the GPU, so that each may get more threads."""
    return tokens <= 256 and not invariant()


@contextmanager
def precompiling() -> Iterator[list[Any]]:
    """Turn launches into background compilations. The list holds the kernels after the block."""
    requested: list[Any] = []
    token = _requested.set(requested)
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            yield requested
    finally:
        _requested.reset(token)
    compiled = (kernel.result() if hasattr(kernel, "result") else kernel for kernel in requested)
    requested[:] = {id(kernel): kernel for kernel in compiled}.values()


def why_too_large(kernels: list[Any]) -> str | None:
    """Names the first compiled kernel that this GPU could not load."""
    for kernel in kernels:
        metadata = kernel.metadata
        for resource, needed, most in (
            ("bytes of shared memory", metadata.shared, current_gpu().shared_bytes),
            ("columns of tensor memory", getattr(metadata, "tmem_size", 0) or 0, TMEM_COLUMNS),
        ):
            if needed > most:
                return f"the kernel {kernel.name} needs {needed} {resource}, and there are {most}"
    return None


def load_kernels(kernels: list[Any]) -> None:
    """Build each kernel's C launcher and load its code, which a first launch would do in turn."""
    build = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))
    # Only to fill the cache: all launchers are one module by name, so threads get each other's.
    for kernel in kernels:
        kernel._init_handles()


def padded_width(width: int) -> int:
    """What a tile holds of so many channels: `tl.arange` and `tl.dot` take no other sizes."""
    return max(16, next_power_of_2(width))


@triton.jit
def within(mask: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`mask`, less the padding among `channels`, which is [1, padded_width(WIDTH)]."""
    if channels.shape[1] == WIDTH:
        return mask
    else:
        return mask & (channels < WIDTH)


def warps_for(elements: int, per_thread: int = 16) -> int:
    return min(16, max(1, next_power_of_2(elements) // (32 * per_thread)))
