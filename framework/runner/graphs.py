"""The sizes that steps are padded to, and a CUDA graph for each."""

import bisect
import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from partita_kernels.attention.interface import StepShape

Call = tuple[Callable[..., Any], *tuple[Hashable, ...]]  # one that a graph may hold


def _ladder(limit: int, rungs: list[tuple[int, int]]) -> list[int]:
    """Sizes up to `limit`, where each (step, last) goes on from the one before."""
    sizes = [0]
    for step, last in rungs:
        sizes += range(sizes[-1] + step, min(last, limit) + 1, step)
    return sorted({*sizes[1:], limit})


class Buckets:
    """Padding costs little: a GEMM's tiles are as coarse, and most kernels skip it."""

    def __init__(self, max_sequences: int, max_tokens: int, padded: bool) -> None:
        """Unless `padded`, steps keep their own sizes."""
        self.padded = padded
        small = [(1, 2), (2, 4), (4, 8), (8, 32), (16, 256), (64, max_sequences)]
        self.decodes = _ladder(max_sequences, small)
        self.samples = _ladder(
            max_sequences, [(1, 1), (7, 8), (8, 16), (16, 64), (64, max_sequences)]
        )
        large = [(16, 32), (32, 64), (64, 1536), (128, 3072), (256, 8192), (1024, max_tokens)]
        self.mixed = _ladder(max_tokens, large)

    def shapes(self) -> list[StepShape]:
        """Largest first, so that the others reuse its memory."""
        shapes = [StepShape(tokens, False) for tokens in self.decodes]
        return sorted(shapes + [StepShape(tokens, True) for tokens in self.mixed], reverse=True)

    def roomiest(self) -> list[StepShape]:
        """Among these is the step that needs the longest work list.

        Attention cuts a very small step into more pieces, and unpadded it may be a mixed one.
        """
        smallest = range(1, 0 if self.padded else self.mixed[0])
        return self.shapes() + [StepShape(tokens, True) for tokens in smallest]

    def pad(self, shape: StepShape) -> StepShape:
        sizes = self.mixed if shape.mixed else self.decodes
        return StepShape(self._at_least(shape.tokens, sizes), shape.mixed)

    def pad_samples(self, count: int) -> int:
        return self._at_least(count, self.samples)

    def _at_least(self, size: int, sizes: list[int]) -> int:
        return sizes[bisect.bisect_left(sizes, size)] if self.padded else size


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _upload(graph: torch.cuda.CUDAGraph) -> None:
    """Spare the first replay this work. If the call fails, that replay still does it."""
    handles = (graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream)
    _driver().cuGraphUpload(*map(ctypes.c_void_p, handles))


class Graphs:
    """Graphs that share one pool of memory: a result must be used before the next replay."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._pool: Any = None
        self.bypassed = False  # for a step whose launches no graph holds

    def __len__(self) -> int:
        return len(self._captured)

    def clear(self) -> None:
        """Forget them all, and with them their memory."""
        self._captured.clear()
        self._pool = None

    def capture(self, function: Callable[..., Any], *arguments: Hashable) -> None:
        """The current stream must not be the default one."""
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            result = function(*arguments)
        finally:
            graph.capture_end()
        _upload(graph)
        self._captured[function, arguments] = graph, result

    def run(self, function: Callable[..., Any], *arguments: Hashable) -> Any:
        """Replay this call if it was captured, and otherwise make it."""
        if self.bypassed or (captured := self._captured.get((function, arguments))) is None:
            return function(*arguments)
        captured[0].replay()
        return captured[1]
