"""What a row asks for is a record in one int32 buffer, as in `adjustments`.

Its results are a run of float32: its token's logprob, the ids of the likeliest tokens, their
logprobs, and those of the tokens that it named. Ids below 2**24 are exact as floats.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

HEADER = 4  # words, as `pack` lists them


class Sampled(NamedTuple):
    raw: Tensor  # float32 [rows, vocabulary]: the model's logits
    adjusted: Tensor  # the same, as they were sampled from
    cutoffs: Tensor | None  # the least of those that the filters kept
    tokens: Tensor  # int32 [rows]


def pack(top: int, token_ids: Sequence[int], processed: bool, temperature: float) -> np.ndarray:
    """With `processed`, the row is scored by its adjusted logits, from its cutoff up."""
    bits = np.float32(temperature).view(np.int32)
    return np.array([top, len(token_ids), processed, bits, *token_ids], np.int32)


def score(sampled: Sampled, records: Tensor, starts: Tensor, places: Tensor, out: Tensor) -> None:
    """Write the results of each row that has a record to `out`, from `places[row]` on."""
    for row, (start, place) in enumerate(zip(starts.tolist(), places.tolist(), strict=True)):
        if not start:
            continue
        top, named, processed = records[start : start + 3].tolist()
        logits = (sampled.adjusted if processed else sampled.raw)[row]
        if processed and sampled.cutoffs is not None:
            logits = logits.masked_fill(logits < sampled.cutoffs[row], -torch.inf)
        temperature = records[start + 3 : start + HEADER].view(torch.float32)
        logprobs = ((logits - logits.max()) / temperature).log_softmax(0)
        best, own = logprobs.topk(top), sampled.tokens[row : row + 1].clamp_min(0)
        asked = records[start + HEADER :][:named]
        results = torch.cat((logprobs[own], best.indices.float(), best.values, logprobs[asked]))
        out[place : place + len(results)] = results
