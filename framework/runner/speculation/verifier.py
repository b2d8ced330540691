"""Verifying drafts on the device, so that the host never waits to learn what was accepted.

The model samples its own token at every drafted position, with the randomness of that position.
A draft token is accepted if it is the one sampled. For a draft that is a fixed guess, that is
rejection sampling, and the output is the very one that the request would get without drafts.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.graphs import Call
from framework.runner.hooks.base import Hook
from framework.runner.sampling.pending import Pending
from framework.runner.transfer import send


class Verifier(Hook):
    def __init__(self, buffers: Buffers, longest: int) -> None:
        self._tables = tables = buffers.tables
        self._inputs = inputs = buffers.inputs.samples
        self._graphs = buffers.graphs
        self._buffer = tables.lag.new_zeros(5, tables.padding_row, dtype=torch.int64)
        # Each decode's row and start; then each sampling sequence's row, first sample and drafts.
        self._rows, self._starts, self.sampling_rows, self._firsts, self._drafts = self._buffer
        self._ahead = torch.arange(longest, device=self._buffer.device)
        self._proposed = tables.lag.new_zeros(len(inputs.targets))
        self.sources = torch.zeros_like(self._rows)  # where each sampled its last token from
        self._indices: list[int] = []
        self._shown: Pending | None = None
        self.lasts = torch.zeros_like(tables.lag)  # by row: the position of its last token

    def before_forward(self, flat: FlatStep) -> None:
        """Correct the inputs that were sent, once the drafter has written its tokens."""
        step, sampled = flat.step, flat.order[flat.sampled]
        decodes, padding = step.decodes, self._tables.padding_row
        rows, starts = np.array((step.rows, step.starts))
        firsts = np.flatnonzero(np.diff(sampled, prepend=-1))
        self._indices = sampled[firsts].tolist()
        buffer = np.zeros(self._buffer.shape, np.int64)
        buffer[0] = buffer[2] = padding
        buffer[:2, :decodes] = rows[:decodes], starts[:decodes]
        drafts = np.diff(firsts, append=len(sampled)) - 1
        buffer[2:, : len(firsts)] = rows[self._indices], firsts, drafts
        send(buffer, self._buffer)
        self._graphs.run(self._align)
        self._shown = None
        if (self._tables.constrained[rows[self._indices]] & (drafts > 0)).any():
            # A grammar's masks follow the drafts, so these reach the host before the model starts.
            self._shown = Pending(len(step.rows))
            proposed = self._proposed[: len(sampled)].to("cpu", non_blocking=True, copy=True)
            self._shown.add_tokens(sampled.tolist(), proposed)
            self._shown.seal(self._proposed.device)

    def drafts(self) -> dict[int, list[int]]:
        """A sequence's last sample follows its drafts, and is compared with none."""
        shown = self._shown.wait().tokens if self._shown else ()
        return {index: tokens[:-1] for index, tokens in enumerate(shown)}

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        pending.add_accepted(self._indices, self._graphs.run(self._accept))

    def calls(self) -> Iterator[Call]:
        yield from ((self._align,), (self._accept,))

    def accepted_drafts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each sampling sequence's row and first token, and how many of its tokens were accepted:
        none if it had no drafts."""
        first = self._inputs.sources[self._firsts]
        return self.sampling_rows, first, (self.sources - first + 1) * (self._drafts > 0)

    def _align(self) -> None:
        tables, inputs = self._tables, self._inputs
        lags = (self._starts - self.lasts[self._rows]) * (self._starts > 0)
        tables.lag.zero_().scatter_(0, self._rows, lags.int())
        shifts = tables.lag[inputs.targets // tables.row_tokens]
        inputs.targets.sub_(shifts)
        inputs.counters[:, 2].sub_(shifts)
        torch.take(tables.tokens, inputs.targets, out=self._proposed)

    def _accept(self) -> Tensor:
        inputs = self._inputs
        same = self._tables.tokens.take(inputs.targets) == self._proposed
        places = (self._firsts[:, None] + self._ahead).clamp_max_(len(same) - 1)
        accepted = (same[places] & (self._ahead < self._drafts[:, None])).cumprod(1).sum(1)
        last = self._firsts + accepted
        self.lasts.scatter_(0, self.sampling_rows, inputs.counters[last, 2])
        torch.take(inputs.sources, last, out=self.sources)
        return accepted
