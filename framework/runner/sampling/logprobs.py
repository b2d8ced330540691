"""Log-probabilities: computed on the device, and read once the step has finished."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framework.protocol import LogprobsRequest, TokenLogprobs
from framework.runner.transfer import to_device
from partita_kernels.logprobs.reference import Sampled, pack
from partita_kernels.ops import Ops


def result_size(request: LogprobsRequest) -> int:
    return 1 + 2 * request.top + len(request.token_ids)


class Scores:
    """The results of these requests, one after another, on their way to the host."""

    def __init__(self, results: Tensor, requests: Sequence[LogprobsRequest]) -> None:
        self._results, self._requests = results.to("cpu", non_blocking=True, copy=True), requests

    def read(self) -> list[TokenLogprobs]:
        values, entries, end = self._results.tolist(), [], 0
        for request in self._requests:
            start, end, top = end + 1, end + result_size(request), request.top
            ids, scores = values[start : start + top], values[start + top : end]
            entries.append(
                TokenLogprobs(values[start - 1], [*map(int, ids)], scores[:top], scores[top:])
            )
        return entries


def score_prompt(ops: Ops, logits: Tensor, tokens: list[int], request: LogprobsRequest) -> Scores:
    """Row i of `logits` scores `tokens[i]`."""
    rows, size = len(tokens), result_size(request)
    record = np.append(0, pack(request.top, request.token_ids, processed=False, temperature=1))
    arrays = (tokens, record, [1] * rows, np.arange(rows) * size)
    ids, *asked = (to_device(array, logits.device, torch.int32) for array in arrays)
    results = logits.new_empty(rows * size)
    ops.logprobs.score(Sampled(logits, logits, None, ids), *asked, results)
    return Scores(results, [request] * rows)
