"""An encoder's executor. Each sequence of a step is admitted, run whole and pooled in it."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.control import FlushCache, Pause, Resume, Retract, StartProfile, StopProfile
from framework.errors import PartitaError
from framework.layers.bidirectional.encoder import EncoderModel
from framework.layers.bidirectional.pooler import token_weights
from framework.protocol import Control, Reply, Submit
from framework.runner.control.profiler import Profiler
from framework.runner.sampling.pending import Pending
from framework.runner.transfer import to_device
from framework.scheduler.step import Step
from framework.spec.pooler import Mode
from partita_kernels.packed_attention.reference import Packing


class _EncoderStep(NamedTuple):
    requests: list[Submit]
    packing: Packing
    lengths: np.ndarray
    firsts: np.ndarray  # each sequence's first token
    positions: np.ndarray  # of each token, in its sequence

    @property
    def only_cls(self) -> bool:
        return all(request.pooling_modes == ("cls",) for request in self.requests)


class EncoderRunner:
    def __init__(self, model: EncoderModel, rank: int) -> None:
        self.model, self.device = model, model.context.device
        self._profiler = Profiler(rank)
        self._launched: tuple[_EncoderStep, Tensor]

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        lengths = np.array(step.counts)
        firsts = np.cumsum(lengths) - lengths
        positions = np.arange(lengths.sum()) - np.repeat(firsts, lengths)
        requests = [admission.request for admission in step.admissions]
        batch = _EncoderStep(
            requests, Packing.of(step.counts, self.device), lengths, firsts, positions
        )
        inputs = to_device(self._inputs(batch), self.device, torch.int64)
        rows = self._pooled_rows("cls", batch) if batch.only_cls else None
        self._launched = batch, self.model(inputs, batch.packing, rows)

    @torch.inference_mode()
    def sample(self, masks: dict[int, bytes]) -> Pending:
        batch, hidden = self._launched
        pending = Pending(len(batch.requests))
        alike: dict[tuple[tuple[Mode, ...], bool], list[int]] = defaultdict(list)
        for index, request in enumerate(batch.requests):
            alike[request.pooling_modes, request.pool_head].append(index)
        for (modes, with_head), indices in alike.items():
            pooled = torch.cat([self._pool(mode, batch, hidden) for mode in modes], dim=1)
            pooled = self.model.pooler(pooled) if with_head else pooled
            rows = pooled.to("cpu", non_blocking=True).unbind()
            for index in indices:
                pending.add_extra(index, "pooled", rows[index].tolist)
        return pending.seal(self.device)

    def drafts(self) -> dict[int, list[int]]:
        return {}

    def hash_embeddings(self, embeddings: bytes) -> list[int]:
        raise AssertionError("the gate gives an encoder no embeddings")

    def control(self, command: Control) -> Reply:
        try:
            match command.operation:
                case FlushCache() | Pause() | Resume() | Retract():
                    pass  # the scheduler's alone
                case StartProfile(folder):
                    self._profiler.start(folder)
                case StopProfile():
                    self._profiler.stop()
                case _:
                    raise PartitaError("an encoder has no adapters, experts, updates or sleep")
        except PartitaError as error:
            return Reply(command.id, str(error))
        return Reply(command.id)

    def _inputs(self, batch: _EncoderStep) -> np.ndarray:
        architecture, positions, lengths = self.model.architecture, batch.positions, batch.lengths
        prompts = itertools.chain.from_iterable(request.prompt for request in batch.requests)
        ids = np.fromiter(prompts, np.int64, len(positions))
        seconds = [request.second_segment or len(request.prompt) for request in batch.requests]
        has_two = architecture.segments is not None and architecture.segments.outputs > 1
        segments = (positions >= np.repeat(seconds, lengths)) & has_two
        if (padding_id := architecture.padding_id) is not None:
            # That token takes no position, even where a text spells it.
            counted = np.cumsum(real := ids != padding_id)
            before = np.repeat(counted[batch.firsts] - real[batch.firsts], lengths)
            positions = (counted - before) * real + padding_id
        return np.stack((ids, positions, segments))

    def _pooled_rows(self, mode: Mode, batch: _EncoderStep) -> Tensor:
        skipped = np.array([each.pool_from for each in batch.requests])
        places = batch.firsts + (skipped if mode == "cls" else batch.lengths - 1)
        return to_device(places, self.device, torch.int64)

    def _pool(self, mode: Mode, batch: _EncoderStep, hidden: Tensor) -> Tensor:
        """float32 [sequences, hidden]"""
        if batch.only_cls:
            return hidden.float()
        if mode in ("cls", "last"):
            return hidden.index_select(0, self._pooled_rows(mode, batch)).float()
        lengths, skipped = batch.lengths, np.array([each.pool_from for each in batch.requests])
        spans = np.repeat(skipped, lengths), np.repeat(lengths, lengths)
        weights = token_weights(mode, batch.positions, *spans)
        shares = to_device(weights, self.device, torch.float32)[:, None]
        values = hidden * shares
        if mode == "max":
            values.masked_fill_(shares == 0, -torch.inf)
        reduction, bounds = "max" if mode == "max" else "sum", batch.packing.bounds
        return torch.segment_reduce(values, reduction, offsets=bounds, unsafe=True)
