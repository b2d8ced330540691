"""Advancing recurrent states by the drafts that were accepted."""

from collections.abc import Iterator

import torch

from framework.layers.decoder import Decoder
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import StepCaches
from framework.runner.graphs import Call
from framework.runner.hooks.base import Hook
from framework.runner.sampling.pending import Pending
from framework.runner.speculation.verifier import Verifier
from partita_kernels.attention.interface import StepShape


class AcceptedStates(Hook):
    def __init__(self, model: Decoder, buffers: Buffers, verifier: Verifier) -> None:
        self._buffers, self._verifier = buffers, verifier
        self._layers = list(zip(model.branches, model.architecture.cache_suffixes, strict=True))

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        step = flat.step
        if sum(step.counts[: step.decodes]) > step.decodes:
            # A prompt's last token may be placed among the decodes, if it came alone.
            sequences = step.decodes + step.counts[step.decodes :].count(1)
            self._buffers.graphs.run(self._accept, self._size(sequences))

    def calls(self) -> Iterator[Call]:
        sizes = {self._size(count) for count in self._buffers.buckets.samples}
        return ((self._accept, size) for size in sorted(sizes, reverse=True))

    def _size(self, sequences: int) -> int:
        return min(self._buffers.buckets.pad_samples(sequences), self._buffers.tables.padding_row)

    def _accept(self, size: int) -> None:
        rows, firsts, counts = (each[:size] for each in self._verifier.accepted_drafts())
        drafted = torch.stack((rows, firsts, counts, counts), dim=1).int()
        caches = StepCaches(self._buffers.metadata, StepShape(size, False), rows, rows, None)
        for layer, suffix in self._layers:
            layer.accept(drafted, caches.suffixed(suffix))
