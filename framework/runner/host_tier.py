"""One rank's pages in host memory, and the copies to and from them."""

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor

from framework.errors import ConfigError
from framework.layers.context import Caches
from framework.runner.tables import to_device
from framework.scheduler.step import Step

SMALL_STORE_BYTES = 16 << 20  # less goes in one launch, which is soon out of the model's way


def _words(cache: Tensor) -> Tensor:
    """[layers, planes, pages, words]"""
    return cache.flatten(3).view(torch.int32)


class HostTier:
    """On the CPU, where a copy has ended when it returns."""

    def __init__(self, slots: int, caches: list[Tensor], kernels: ModuleType) -> None:
        self._copy_pages = kernels.copy_pages
        shapes = [(*cache.shape[:2], slots, cache.shape[3]) for cache in map(_words, caches)]
        self._pools = [self._allocate(shape) for shape in shapes]
        self.attach(caches)

    def attach(self, caches: list[Tensor]) -> None:
        """The model's cache comes last, after the draft's if there is one."""
        self._pairs = list(zip(map(_words, caches), self._pools, strict=True))
        self._model_cache = caches[-1]

    def begin(self, step: Step, by_layer: bool) -> None:
        """Start the step's copies. `by_layer`: the forward pass will read through `arriving`."""
        for device, host in self._pairs:
            if step.stores:
                self._copy(device, host, torch.tensor(step.stores, dtype=torch.int32))
            if step.loads:
                self._copy(host, device, torch.tensor(step.loads, dtype=torch.int32))

    def arriving(self) -> Caches:
        return self._model_cache

    def rehearse(self) -> None:
        """Launch each variant of the copy, with nothing to copy."""
        nothing = self._model_cache.new_zeros(1, 2, dtype=torch.int32)[:0]
        for device, host in self._pairs:
            self._copy(device, host, nothing)

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.int32)

    def _copy(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        self._copy_pages(source.flatten(0, -3), target.flatten(0, -3), pairs)


class PinnedHostTier(HostTier):
    """Stores and loads each have a stream, and the forward pass waits for a layer at a time."""

    def __init__(self, slots: int, caches: list[Tensor], kernels: ModuleType) -> None:
        super().__init__(slots, caches, kernels)
        self._storing, self._loading = torch.cuda.Stream(), torch.cuda.Stream()
        layers = sum(len(cache) for cache in caches)
        self._stored = [torch.cuda.Event() for _ in range(layers)]
        self._ready = [torch.cuda.Event(external=True) for _ in range(layers)]  # graphs wait on it
        for event in (*self._stored, *self._ready):
            event.record()
        self._model_ready = self._ready[-len(caches[-1]) :]
        self._busy_pages: set[int] = set()  # of the stores that may not have ended
        self._busy_slots: set[int] = set()

    def begin(self, step: Step, by_layer: bool) -> None:
        if not (step.stores or step.loads or self._busy_pages):
            return
        main, gpu = torch.cuda.current_stream(), self._model_cache.device
        if self._stored[-1].query():
            self._busy_pages, self._busy_slots = set(), set()
        self._busy_pages.update(page for page, _ in step.stores)
        self._busy_slots.update(slot for _, slot in step.stores)
        clash = not (
            self._busy_slots.isdisjoint(slot for slot, _ in step.loads)
            and self._busy_pages.isdisjoint(step.reused_pages)
        )
        layers = [pair for caches in self._pairs for pair in zip(*caches, strict=True)]
        if step.stores:
            self._storing.wait_stream(main)
            with torch.cuda.stream(self._storing):
                self._store(layers, to_device(step.stores, gpu, torch.int32))
        if not (step.loads or clash):
            return
        self._loading.wait_stream(main)
        with torch.cuda.stream(self._loading):
            pairs = to_device(step.loads, gpu, torch.int32)
            for (device, host), stored, ready in zip(
                layers, self._stored, self._ready, strict=True
            ):
                if clash:
                    stored.wait()
                if step.loads:
                    self._copy(host, device, pairs)
                ready.record()
        # Drafting comes before the first layer, and its own cache is copied first.
        main.wait_event(self._model_ready[0 if by_layer else -1])

    def arriving(self) -> Caches:
        return self

    def __getitem__(self, layer: int) -> Tensor:
        self._model_ready[layer].wait()
        return self._model_cache[layer]

    def _store(self, layers: list[tuple[Tensor, Tensor]], pairs: Tensor) -> None:
        small = len(pairs) * self._model_cache[:, :, 0].nbytes <= SMALL_STORE_BYTES
        for device, host in self._pairs if small else ():
            self._copy(device, host, pairs)
        for (device, host), stored in zip(layers, self._stored, strict=True):
            if not small:
                self._copy(device, host, pairs)
            stored.record()

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        # torch's own pinned allocator would round the size up to a power of two.
        size = 4 * torch.Size(shape).numel()
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        pool = torch.frombuffer(memory, dtype=torch.int32)
        with ThreadPoolExecutor() as threads:  # pinning would fault the pages in one by one
            list(threads.map(Tensor.zero_, pool.chunk(os.cpu_count() or 1)))
        if error := int(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), size, 0)):
            raise ConfigError(f"cache.host_gb: cannot pin {size / 1e9:.1f} GB (CUDA error {error})")
        weakref.finalize(self, _unpin, pool).atexit = False
        return pool.view(shape)


def _unpin(pool: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pool.data_ptr())
