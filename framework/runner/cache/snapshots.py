"""Copying recurrent states between a request's live pages and the prefix cache's."""

import torch

from framework.cache.pool import Copies
from framework.cache.table import NO_PAGE
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.hooks.base import Hook
from framework.runner.transfer import to_device


class Snapshots(Hook):
    def __init__(self, buffers: Buffers) -> None:
        self._pool, self._kernels = buffers.pool, buffers.context.ops.pages

    def before_forward(self, flat: FlatStep) -> None:
        for copies in filter(None, (flat.step.snapshots, flat.step.restores)):
            self._copy(copies)

    def precompile(self) -> None:
        self._copy([(NO_PAGE, self._pool.blank_page)])

    def _copy(self, copies: Copies) -> None:
        words, blank = self._pool.words, self._pool.blank_page
        pairs = [(blank if origin == NO_PAGE else origin, page) for origin, page in copies]
        self._kernels.copy_pages(words, words, to_device(pairs, words.device, torch.int32))
