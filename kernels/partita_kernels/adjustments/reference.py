"""What a row asks for is a record in one int32 buffer, so that no launch depends on it.

`starts[i]` is where row i's record begins in `records`, or 0 if it has none.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita_kernels.operands import cdiv

HEADER = 9  # words: three penalties and six counts, as `pack` lists them
ANY_TOKEN = -1  # pads a short banned run on the left


class History(NamedTuple):
    """Each row's tokens so far end just before `tokens[ends[i]]`. Negative ones do not count."""

    tokens: Tensor  # int32, flat
    ends: Tensor  # int64 [rows]
    row_tokens: int  # they begin at the last multiple of this


def pack(
    *,
    prompt_tokens: int,
    penalties: tuple[float, float, float],
    bias: Mapping[int, float],
    min_tokens: int,
    stops: Sequence[int],
    banned: Sequence[Sequence[int]],
) -> np.ndarray:
    """A record for `adjust`. The penalties are for repetition, presence and frequency."""
    width, stops = max(map(len, banned), default=0), stops if min_tokens else ()
    counts = [prompt_tokens, min_tokens, len(bias), len(stops), len(banned), width]
    runs = [token for run in banned for token in (*[ANY_TOKEN] * (width - len(run)), *run)]
    floats = np.array([*penalties, *bias.values()], np.float32).view(np.int32)
    parts = (floats[:3], [*counts, *bias], floats[3:], [*stops, *runs])
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def adjust(logits: Tensor, history: History, records: Tensor, starts: Tensor) -> Tensor:
    """Change float32 `logits` in place: penalise, add biases, then rule out the stop tokens of a
    reply that is too short, and the last token of each banned run that the reply has begun."""
    for row, start, end in zip(logits, starts.tolist(), history.ends.tolist(), strict=True):
        if not start:
            continue
        penalties = records[start : start + 3].view(torch.float32).tolist()
        counts = records[start + 3 : start + HEADER].tolist()
        prompt, min_tokens, biases, stops, runs, width = counts
        sizes = [biases, biases, stops, runs * width]
        biased, bias, stop_tokens, banned = records[start + HEADER :][: sum(sizes)].split(sizes)
        known = history.tokens[end - end % history.row_tokens : end]
        reply = known[prompt:]
        if penalties != [1, 0, 0]:
            _penalize(row, known[known >= 0], reply[reply >= 0], *penalties)
        row[biased] += bias.view(torch.float32)
        if len(reply) < min_tokens:
            row[stop_tokens] = -torch.inf
        if runs:
            heads, lasts = banned.view(runs, width).split([width - 1, 1], dim=1)
            padded = torch.cat((reply.new_full((width,), ANY_TOKEN), reply))
            begun = ((heads == padded[len(reply) + 1 :]) | (heads == ANY_TOKEN)).all(1)
            row[lasts[begun]] = -torch.inf
    return logits


def _penalize(
    row: Tensor, known: Tensor, reply: Tensor, repetition: float, presence: float, frequency: float
) -> None:
    values, limit = row[known], torch.finfo(row.dtype).max
    repeated = torch.where(values > 0, values / row.new_tensor(repetition), values * repetition)
    row[known] = repeated.clamp(-limit, limit)
    tokens, counts = reply.unique(return_counts=True)
    row[tokens] = row[tokens] - frequency * counts.float() - presence


def mask(logits: Tensor, records: Tensor, starts: Tensor) -> Tensor:
    """Here a record has a bit for each token. Those without one go to -inf, in place."""
    vocabulary, bits = logits.shape[1], torch.arange(32, dtype=torch.int32, device=logits.device)
    for row, start in zip(logits, starts.tolist(), strict=True):
        if start:
            words = records[start : start + cdiv(vocabulary, 32)]
            row.masked_fill_((words[:, None] >> bits & 1).flatten()[:vocabulary] == 0, -torch.inf)
    return logits
