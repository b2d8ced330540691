"""M-RoPE: an image's tokens are rotated by their row and column, and the text after it follows on.

A step says by how much each token's rope position differs from its position in the cache. That
is the same for all tokens after the last image, so unverified drafts cannot change it. A draft
layer keeps to the positions in the cache: it sees no image, and distances in text are the same.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from framework.layers.context import Batch
from framework.protocol import ImageSpan
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import StepCaches
from framework.runner.hooks.base import Hook
from framework.runner.transfer import send
from framework.spec.tower import Tower
from partita_kernels.attention.interface import StepShape
from partita_kernels.embedding.reference import RopeShifts


class ImagePositions(Hook):
    def __init__(self, tower: Tower, buffers: Buffers) -> None:
        self._tables, self._side, device = buffers.tables, tower.token_side, buffers.hidden.device
        axes = torch.tensor(tower.rope_axes, dtype=torch.int32, device=device)
        self._shifts = RopeShifts(axes.new_zeros(len(buffers.hidden), 3), axes)
        self._written = 0  # rows of those that may not be zero
        self._after_images = np.zeros(len(self._tables.images_end), np.int32)  # by row

    def before_forward(self, flat: FlatStep) -> None:
        if not (self._tables.image_rows or self._written):
            return
        for admission in flat.step.admissions:
            images = admission.request.images
            self._after_images[admission.row] = sum(map(self._shift_after, images))
        sequences, ends = flat.sequences, self._tables.images_end[flat.sequences.rows]
        live = int(sequences.counts.sum()) if ends.any() else 0
        if not (live or self._written):
            return
        shifts = np.zeros((max(live, self._written), 3), np.int32)
        if live:
            after = self._after_images[sequences.rows] * (ends > 0)
            shifts[:live] = np.repeat(after, sequences.counts)[:, None]
        for row, start, count, first in self._tables.among_images(sequences):
            self._fill(shifts[first : first + count], self._tables.requests[row].images, start)
        send(shifts, self._shifts.by_token)
        self._written = live

    def extend(self, batch: Batch, shape: StepShape) -> Batch:
        cast(StepCaches, batch.caches).rope_shifts = self._shifts
        return batch

    def _shift_after(self, image: ImageSpan) -> int:
        return max(image.height, image.width) // self._side - image.length

    def _fill(self, shifts: np.ndarray, images: Sequence[ImageSpan], start: int) -> None:
        """For a prompt's tokens from `start` on."""
        shifts[:] = 0
        for image in images:
            begin, end = max(start, image.offset), min(start + len(shifts), image.end)
            if begin < end:
                index = np.arange(begin, end) - image.offset
                grid = np.stack((0 * index, *np.divmod(index, image.width // self._side)), axis=1)
                shifts[begin - start : end - start] += grid - index[:, None]
            shifts[max(0, image.end - start) :] += self._shift_after(image)
