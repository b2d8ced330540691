"""One rank's pages in host memory, and the copies to and from them."""

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from framework.architecture.decoder import DRAFT
from framework.errors import ConfigError
from framework.layers.context import Batch
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import StepCaches
from framework.runner.hooks.base import Hook
from framework.runner.transfer import to_device
from framework.scheduler.step import Step
from partita_kernels.attention.interface import StepShape

SMALL_STORE_BYTES = 16 << 20  # less goes in one launch, which is soon out of the model's way


class HostTier(Hook):
    """On the CPU, where a copy has ended when it returns."""

    def __init__(self, buffers: Buffers, pages: int) -> None:
        self._pool, self._copy = buffers.pool, buffers.context.ops.pages.copy_pages
        planes, _, words = self._pool.words.shape
        self._host = self._allocate((planes, pages, words))

    def before_forward(self, flat: FlatStep) -> None:
        step, device = flat.step, self._pool.words
        if step.stores:
            self._copy(device, self._host, torch.tensor(step.stores, dtype=torch.int32))
        if step.loads:
            self._copy(self._host, device, torch.tensor(step.loads, dtype=torch.int32))

    def precompile(self) -> None:
        device = self._pool.words
        self._copy(device, self._host, device.new_zeros(1, 2)[:0])

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.int32)


class PinnedHostTier(HostTier):
    """Stores and loads each have a stream. They go through the planes in stripes, about one
    for each layer, and a step with a prefill waits for a stripe at a time."""

    def __init__(self, buffers: Buffers, pages: int) -> None:
        super().__init__(buffers, pages)
        self._storing, self._loading = torch.cuda.Stream(), torch.cuda.Stream()
        places = self._pool.layout.places
        self._stripe = max((len(planes) for planes in self._pool.planes.values()), default=1)
        stripes = range(0, len(self._host), self._stripe)
        self._stored = [torch.cuda.Event() for _ in stripes]
        self._ready = [torch.cuda.Event(external=True) for _ in stripes]  # graphs wait on them
        for event in (*self._stored, *self._ready):
            event.record()
        drafts = (place for name, place in places.items() if name.endswith(DRAFT))
        self._drafts_end = max((place.pieces[-1].plane for place in drafts), default=0)
        self._busy_pages: set[int] = set()  # of the stores that may not have ended
        self._busy_slots: set[int] = set()
        self._arriving = False

    def before_forward(self, flat: FlatStep) -> None:
        step = flat.step
        if not (step.stores or step.loads or self._busy_pages):
            return
        clash, main = self._clashes(step), torch.cuda.current_stream()
        if step.stores:
            self._storing.wait_stream(main)
            with torch.cuda.stream(self._storing):
                self._store(to_device(step.stores, self._pool.slab.device, torch.int32))
        if step.loads or clash:
            self._loading.wait_stream(main)
            with torch.cuda.stream(self._loading):
                self._load(to_device(step.loads, self._pool.slab.device, torch.int32), clash)
            # Drafting comes before the first layer, and a state's copy takes every plane.
            self._arriving = flat.shape.mixed and not (step.snapshots or step.restores)
            self._await_plane(self._drafts_end if self._arriving else -1)

    def extend(self, batch: Batch, shape: StepShape) -> Batch:
        if shape.mixed:
            cast(StepCaches, batch.caches).await_plane = self._await_plane
        return batch

    def after_forward(self, flat: FlatStep) -> None:
        if self._arriving:  # no layer may have asked for the last planes
            self._await_plane(-1)
            self._arriving = False

    def _await_plane(self, plane: int) -> None:
        self._ready[plane // self._stripe].wait()

    def _clashes(self, step: Step) -> bool:
        """Whether the step loads or overwrites a page that is still being stored."""
        if self._stored[-1].query():
            self._busy_pages, self._busy_slots = set(), set()
        self._busy_pages.update(page for page, _ in step.stores)
        self._busy_slots.update(slot for _, slot in step.stores)
        return not (
            self._busy_slots.isdisjoint(slot for slot, _ in step.loads)
            and self._busy_pages.isdisjoint(step.reused_pages)
        )

    def _stripes(self) -> list[tuple[Tensor, Tensor]]:
        device, host = (slab.split(self._stripe) for slab in (self._pool.words, self._host))
        return list(zip(device, host, strict=True))

    def _store(self, pairs: Tensor) -> None:
        if small := len(pairs) * self._pool.layout.page_bytes <= SMALL_STORE_BYTES:
            self._copy(self._pool.words, self._host, pairs)
        for (device, host), stored in zip(self._stripes(), self._stored, strict=True):
            if not small:
                self._copy(device, host, pairs)
            stored.record()

    def _load(self, pairs: Tensor, after_stores: bool) -> None:
        stripes = zip(self._stripes(), self._stored, self._ready, strict=True)
        for (device, host), stored, ready in stripes:
            if after_stores:
                stored.wait()
            if len(pairs):
                self._copy(host, device, pairs)
            ready.record()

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
