"""What a step's samples ask for beyond their settings, where the sampler's graphs read it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.arithmetic import cdiv, round_up
from framework.protocol import LogprobsRequest, Submit
from framework.runner.sampling.logprobs import result_size
from framework.runner.tables import Tables
from partita_kernels.adjustments import reference as adjustments
from partita_kernels.logprobs import reference as logprobs

# Room for the average sample, beside its mask. A step that needs more runs outside the graphs.
RECORD_WORDS, RESULT_WORDS = 4096, 2048


class Starts(NamedTuple):
    """For each sample: where its three records begin, or 0, and where its logprobs go."""

    adjustments: Tensor
    masks: Tensor
    logprobs: Tensor
    results: Tensor


class _Packed(NamedTuple):
    request: Submit
    adjustments: np.ndarray
    allowed: np.ndarray | None
    logprobs: np.ndarray | None


class Records:
    def __init__(self, tables: Tables, samples: int, vocabulary: int) -> None:
        self._tables, self._samples = tables, round_up(samples, 4)
        self._header = len(Starts._fields) * self._samples
        room = self._header + samples * (cdiv(vocabulary, 32) + RECORD_WORDS)
        self._words = tables.tokens.new_zeros(room)
        self._results = self._words.new_zeros(samples * RESULT_WORDS, dtype=torch.float32)
        self._packed: dict[int, _Packed] = {}  # by row
        # Of the last step sent.
        self.words, self.results = self._words, self._results
        self.scored: dict[int, LogprobsRequest] = {}  # by place among the samples
        self.result_words = 0

    def starts(self, count: int) -> Starts:
        return Starts(*self.words[: self._header].view(-1, self._samples)[:, :count])

    @property
    def in_place(self) -> bool:
        """Whether the last step's records fit the buffers that the graphs know."""
        return self.words is self._words and self.results is self._results

    def send(self, rows: np.ndarray, masks: dict[int, np.ndarray]) -> None:
        """Sample i is of table row `rows[i]`, and under `masks[i]` if there is one."""
        tables, parts = self._tables, []
        starts = [[0] * len(rows) for _ in Starts._fields]
        self.scored, self.result_words, size = {}, 0, self._header
        samples = zip(rows.tolist(), tables.adjusts[rows].tolist(), strict=True)
        for place, (row, adjusts) in enumerate(samples):
            request, adjusted, allowed, scored = self._pack(row)
            # The gate lets no grammar come with a request's own mask.
            records = (adjusted if adjusts else None, masks.get(place, allowed), scored)
            for column, record in zip(starts, records, strict=False):
                if record is not None:
                    column[place], size = size, size + len(record)
                    parts.append(record)
            if request.logprobs:
                starts[-1][place], self.scored[place] = self.result_words, request.logprobs
                self.result_words += result_size(request.logprobs)

        header = np.zeros((len(starts), self._samples), np.int32)
        header[:, : len(rows)] = starts
        host = torch.empty(size, dtype=torch.int32, pin_memory=self._words.is_cuda)
        np.concatenate([header.ravel(), *parts], out=host.numpy())
        self.words = _with_room(self._words, size)
        self.results = _with_room(self._results, self.result_words)
        self.words[:size].copy_(host, non_blocking=True)

    def forget(self) -> None:
        """Go back to the buffers that the graphs know, once a step has been launched."""
        self.words, self.results = self._words, self._results

    def _pack(self, row: int) -> _Packed:
        request, packed = self._tables.requests[row], self._packed.get(row)
        if packed and packed.request is request:
            return packed
        sampling, scored = request.sampling, None
        adjusted = adjustments.pack(
            prompt_tokens=len(request.prompt),
            penalties=sampling.penalties,
            bias=sampling.logit_bias,
            min_tokens=request.min_tokens,
            stops=request.stop_token_ids,
            banned=sampling.banned,
        )
        if asked := request.logprobs:
            temperature = 1 if asked.mode == "raw" else self._tables.settings[row, 0] or 1
            processed = asked.mode == "processed"
            scored = logprobs.pack(asked.top, asked.token_ids, processed, temperature)
        allowed = np.frombuffer(sampling.allowed, np.int32) if sampling.allowed else None
        packed = self._packed[row] = _Packed(request, adjusted, allowed, scored)
        return packed


def _with_room(buffer: Tensor, size: int) -> Tensor:
    return buffer if size <= len(buffer) else buffer.new_empty(size)
