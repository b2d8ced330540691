"""Copying parts of mapped files to the device."""

from contextvars import ContextVar

import torch
from torch import Tensor

STAGING_BYTES = 8 << 20

_unsynchronized = ContextVar("unsynchronized", default=0)  # this thread's bytes in pinned pieces


def upload(target: Tensor, source: Tensor) -> Tensor:
    """Copy into `target`. Going through pinned pieces lets several threads feed one GPU.

    Experts come as many small matrices, and the threads take turns for every call to torch.
    """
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
