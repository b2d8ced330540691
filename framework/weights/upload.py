"""Copying parts of mapped files to the device."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

STAGING_BYTES, BATCH_BYTES = 8 << 20, 24 << 20

_unsynchronized = ContextVar("unsynchronized", default=0)  # this thread's bytes in pinned pieces


def upload(target: Tensor, source: Tensor) -> Tensor:
    """Copy into `target`. Going through pinned pieces lets several threads feed one GPU."""
    if not target.is_cuda or source.is_cuda or source.nbytes < STAGING_BYTES // 64:
        return target.copy_(source, non_blocking=True)
    pieces = [(target, source)]
    if source.nbytes > STAGING_BYTES:
        rows = max(1, STAGING_BYTES * len(source) // source.nbytes)
        pieces = list(zip(target.split(rows), source.split(rows), strict=True))
    for piece, origin in pieces:
        staged = torch.empty(origin.shape, dtype=origin.dtype, pin_memory=True).copy_(origin)
        piece.copy_(staged, non_blocking=True)
    pending = _unsynchronized.get() + source.nbytes
    if pending > STAGING_BYTES:  # or pinned pieces pile up behind a slow link
        torch.cuda.current_stream().synchronize()
        pending = 0
    _unsynchronized.set(pending)
    return target


def uploaded(source: Tensor, device: torch.device) -> Tensor:
    return upload(torch.empty(source.shape, dtype=source.dtype, device=device), source)


class _Batch:
    def __init__(self) -> None:
        self._alike: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._bytes = 0

    def add(self, target: Tensor, source: Tensor) -> None:
        self._alike[source.shape, source.dtype].append((target, source))
        self._bytes += source.nbytes
        if self._bytes >= BATCH_BYTES:
            self.send()

    def send(self) -> None:
        for pairs in self._alike.values():
            targets, sources = zip(*pairs, strict=True)
            shape = (len(sources), *sources[0].shape)
            staged = torch.empty(shape, dtype=sources[0].dtype, pin_memory=True).unbind()
            torch._foreach_copy_(staged, sources)
            torch._foreach_copy_(targets, staged, non_blocking=True)
        if self._alike:  # as in `upload`
            torch.cuda.current_stream().synchronize()
        self._alike.clear()
        self._bytes = 0


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


@contextmanager
def batching() -> Iterator[None]:
    """For many small matrices, such as experts: threads take turns for every call to torch."""
    token = _batch.set(batch := _Batch())
    try:
        yield
        batch.send()
    finally:
        _batch.reset(token)


def upload_soon(target: Tensor, source: Tensor) -> None:
    """As `upload`, but within `batching` the copy may wait until that block ends."""
    batch = _batch.get()
    if batch and target.is_cuda and not source.is_cuda and source.nbytes <= STAGING_BYTES:
        batch.add(target, source)
    else:
        upload(target, source)
