"""From hidden states to tokens: the head, each request's adjustments, and the sampling."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from framework.arithmetic import cdiv
from framework.layers.decoder import Decoder
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.graphs import Call
from framework.runner.sampling.logprobs import Scores
from framework.runner.sampling.pending import Pending
from framework.runner.sampling.records import Records
from framework.runner.sampling.reports import Reporter
from partita_kernels.adjustments.reference import History
from partita_kernels.logprobs.reference import Sampled
from partita_kernels.sampling.interface import SamplerBackend
from partita_kernels.sampling.reference import Draws


class Stages(NamedTuple):
    """What at least one of a step's samples needs. Each combination has its own graphs."""

    adjusts: bool
    scores: bool
    filters: bool


EVERY_KIND = [Stages(*each) for each in itertools.product((True, False), repeat=3)]


class Sampler:
    def __init__(
        self, model: Decoder, buffers: Buffers, backend: SamplerBackend, reporter: Reporter
    ) -> None:
        self._model, self._buffers, self.backend, self._reporter = model, buffers, backend, reporter
        self._tables, self._inputs = buffers.tables, buffers.inputs.samples
        self._group = model.context.group
        self._ops, most = model.context.ops, buffers.buckets.samples[-1]
        self._records = Records(self._tables, most, model.architecture.vocabulary)

    def sample(self, flat: FlatStep, masks: dict[int, bytes], pending: Pending) -> None:
        tables, sequences = self._tables, flat.sequences
        if len(flat.sampled):
            self._sample_tokens(flat, masks, pending)
        for at in np.flatnonzero(tables.reports[sequences.rows]).tolist():
            row, start, count, first = (int(array[at]) for array in sequences[:4])
            request, tokens = tables.requests[row], range(first, first + count)
            self._reporter.report(pending, int(flat.order[at]), request, row, start, tokens)

    def precompile(self) -> None:
        """NCCL also connects the ranks for a kind of collective when they first make one."""
        for stages in EVERY_KIND:
            self._run(1, stages)
            divided = [n for n in self._buffers.buckets.samples if self._divides(n, stages)]
            for count in divided[:1]:
                self._run(count, stages)

    def calls(self) -> Iterator[Call]:
        plain = [stages for stages in EVERY_KIND if not (stages.adjusts or stages.scores)]
        kinds = plain if self._ops.reads_on_host else EVERY_KIND
        counts = reversed(self._buffers.buckets.samples)
        return ((self._run, *each) for each in itertools.product(counts, kinds))

    def _sample_tokens(self, flat: FlatStep, masks: dict[int, bytes], pending: Pending) -> None:
        buffers, tables, records = self._buffers, self._tables, self._records
        rows, indices = flat.sequences.rows[flat.sampled], flat.order[flat.sampled].tolist()
        count = buffers.buckets.pad_samples(len(rows))
        adjusts, scores, filters = tables.stages[rows].any(0).tolist()
        stages = Stages(adjusts or bool(masks), scores, filters)
        if stages.adjusts or scores:
            records.send(rows, self._masks_by_place(masks, indices))
        if records.in_place:
            buffers.graphs.run(self._run, count, stages)
        else:
            self._run(count, stages)
        pending.add_tokens(indices, buffers.outbox.latest(len(rows)))
        if scores:
            results = Scores(records.results[: records.result_words], [*records.scored.values()])
            pending.add_scores([indices[place] for place in records.scored], results)
        records.forget()

    def _masks_by_place(self, masks: dict[int, bytes], indices: list[int]) -> dict[int, np.ndarray]:
        """A sequence with drafts has several samples in a row, which take its masks in turn."""
        words = cdiv(self._model.architecture.vocabulary, 32)
        left = {
            i: iter(np.frombuffer(own, np.int32).reshape(-1, words)) for i, own in masks.items()
        }
        taken = ((place, next(left[i], None)) for place, i in enumerate(indices) if i in left)
        return {place: mask for place, mask in taken if mask is not None}

    def _divides(self, count: int, stages: Stages) -> bool:
        """Whether each rank samples an equal part of the rows, and is sent only their logits.
        Never with logprobs, which would then be spread over the ranks."""
        ranks = self._group.shard.size
        return ranks > 1 and count % ranks == 0 and not stages.scores

    def _run(self, count: int, stages: Stages) -> None:
        """Reads nothing from the host, so a graph can hold it."""
        inputs, records, tables = self._inputs, self._records, self._tables
        divided, shard = self._divides(count, stages), self._group.shard

        def own(rows: Tensor) -> Tensor:
            # A copy, since Triton compiles again for a pointer that is not 16-byte aligned.
            return rows[:count].chunk(shard.size)[shard.rank].clone() if divided else rows[:count]

        targets, starts = inputs.targets[:count], records.starts(count)
        hidden = self._buffers.hidden.index_select(0, inputs.sources[:count])
        raw = logits = self._model.logits(hidden, divided)
        if stages.adjusts:
            logits = raw.clone() if stages.scores else raw
            # The device's table already holds the token that is still in flight, and the drafts.
            history = History(tables.tokens.view(-1), own(targets), tables.row_tokens)
            self._ops.adjustments.adjust(logits, history, records.words, own(starts.adjustments))
            self._ops.adjustments.mask(logits, records.words, own(starts.masks))
        draws = Draws(own(inputs.settings), own(inputs.counters))
        if stages.filters:
            tokens, cutoffs = self.backend.filter_and_draw(logits, draws)
        else:
            tokens, cutoffs = self.backend.draw(logits, draws, None), None
        if divided:
            tokens = self._group.all_gather(tokens).flatten()
        tables.tokens.view(-1).scatter_(0, targets, tokens)
        self._buffers.outbox.send(tokens, inputs.slot)
        if stages.scores:
            sampled = Sampled(raw, logits, cutoffs, tokens)
            asked = starts.logprobs, starts.results
            self._ops.logprobs.score(sampled, records.words, *asked, records.results)
