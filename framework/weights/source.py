"""What a layer reads its weights from."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from framework.architecture import Projection

STAGING_BYTES = 8 << 20


def upload(target: Tensor, source: Tensor) -> Tensor:
    """Copy into `target`. Going through pinned pieces lets several threads feed one GPU."""
    if not target.is_cuda or source.is_cuda or source.nbytes < STAGING_BYTES // 64:
        return target.copy_(source, non_blocking=True)
    rows = max(1, STAGING_BYTES * len(source) // source.nbytes)
    for piece, origin in zip(target.split(rows), source.split(rows), strict=True):
        staged = torch.empty(origin.shape, dtype=origin.dtype, pin_memory=True).copy_(origin)
        piece.copy_(staged, non_blocking=True)
    torch.cuda.current_stream().synchronize()  # or pinned pieces pile up behind a slow link
    return target


@dataclass(frozen=True)
class Stored:
    """Some rows and columns of a matrix, in the checkpoint's format and not yet read."""

    values: Tensor
    rows: range
    columns: range
    scales: Tensor | None = None  # of the whole matrix, one for each block
    block: tuple[int, int] = (1, 1)  # the rows and columns that a scale covers

    def scales_every(self, rows: int, columns: int) -> Tensor | None:
        """Scales for blocks of this size, or None unless each lies within one stored block."""
        if self.scales is None:
            return None
        grid = self.scales
        for axis, (span, step) in enumerate(((self.rows, rows), (self.columns, columns))):
            size = self.block[axis]
            if size == step and span.start % step == 0:
                grid = grid.narrow(axis, span.start // size, -(-len(span) // size))
                continue
            firsts = torch.arange(span.start, span.stop, step, device=grid.device)
            if (firsts // size != ((firsts + step).clamp_max(span.stop) - 1) // size).any():
                return None
            grid = grid.index_select(axis, firsts // size)
        return grid

    def decoded(self, device: torch.device) -> Tensor:
        """The values that these codes stand for, in float32."""
        values = upload(torch.empty_like(self.values, device=device), self.values).float()
        if self.scales is None:
            return values
        rows, columns = (
            torch.arange(span.start, span.stop, device=device) // size
            for span, size in zip((self.rows, self.columns), self.block, strict=True)
        )
        scales = self.scales.to(device).float()[rows]
        return values * (scales if scales.shape[1] == 1 else scales[:, columns])


class Source(Protocol):
    def matrix(self, projection: Projection, rows: range, columns: range) -> Stored: ...

    def vector(self, name: str, size: int) -> Tensor: ...
