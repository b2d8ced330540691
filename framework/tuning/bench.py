"""Timing and checking tiles on the GPU."""

import fcntl
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from framework.tuning.gemms import Gemm
from framework.tuning.jobs import compile_kernels
from framework.tuning.operands import Operands, Weights
from partita_kernels.gemm.tile import Tiles

REPLAYS = 3
CACHE_FILLS = 3  # L2's worth of other data between two reads of a weight


class BrokenDevice(Exception):
    """A kernel faulted, and this process can use the GPU no more."""


class Bench(ABC):
    """Keeps each GEMM's operands. Subclasses say how time is taken."""

    def __init__(self, device: torch.device, cold_bytes: int = 0) -> None:
        self._device, self._cold_bytes = device, cold_bytes
        self._weights: dict[Gemm, Weights] = {}
        self._operands: dict[tuple[Gemm, int], Operands] = {}

    @contextmanager
    def _turn(self) -> Iterator[None]:
        yield

    def operands(self, gemm: Gemm, tokens: int) -> Operands:
        if (gemm, tokens) not in self._operands:
            with self._turn():
                if gemm not in self._weights:
                    self._weights[gemm] = gemm.weights(self._device, self._cold_bytes)
                self._operands[gemm, tokens] = self._weights[gemm].operands(tokens)
        return self._operands[gemm, tokens]

    def is_right(self, gemm: Gemm, tokens: int, tiles: Tiles) -> bool:
        operands = self.operands(gemm, tokens)
        with self._turn():
            return operands.is_right(tiles)

    @abstractmethod
    def microseconds(self, gemm: Gemm, tokens: int, tiles: Tiles) -> float: ...


class GpuBench(Bench):
    """Searches that share `lock` take turns on the GPU, so they do not disturb each other."""

    def __init__(self, lock: Path) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        gpu: Any = torch.cuda.get_device_properties(device)
        super().__init__(device, CACHE_FILLS * gpu.L2_cache_size)
        self._lock = lock.open("a")
        torch.cuda.set_stream(torch.cuda.Stream(device))  # the default one cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self._loaded: set[tuple[Gemm, int, Tiles]] = set()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise BrokenDevice(str(error).splitlines()[0]) from None
            finally:
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def microseconds(self, gemm: Gemm, tokens: int, tiles: Tiles) -> float:
        operands = self.operands(gemm, tokens)
        if (gemm, tokens, tiles) not in self._loaded:  # whatever fails, fails outside a capture
            for kernel in compile_kernels(lambda: operands.run(tiles)):
                kernel._init_handles()
            with self._turn():
                operands.run(tiles)
            self._loaded.add((gemm, tokens, tiles))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in range(operands.calls):
                operands.run(tiles, call)
        finally:
            graph.capture_end()
        self._last = graph
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        with self._turn():
            torch.cuda._sleep(400_000)  # cycles, in which the host queues what follows
            for mark in marks:  # the first replay only warms up
                graph.replay()
                mark.record()
        return 1e3 * min(a.elapsed_time(b) for a, b in pairwise(marks)) / operands.calls
