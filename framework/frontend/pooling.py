"""Embeddings: the job that asks for one, and the vector that it gives."""

import math
from typing import Any, Literal

from framework.frontend.choice import Delta
from framework.frontend.decoding import convert
from framework.frontend.errors import CallError, Unavailable
from framework.frontend.request import Job, Params, Prompt

Pooling = Literal["last", "mean"]


def pooling_jobs(prompts: list[Prompt], pooling: Pooling, **fields: Any) -> list[Job]:
    """`fields` are those of `Params` that say where and when a prompt runs."""
    params = convert(fields | {"max_tokens": 0}, Params)
    return [Job(prompt=prompt, params=params, pooling=pooling) for prompt in prompts]


def embedding(delta: Delta, normalize: bool, dimensions: int | None = None) -> list[float]:
    if delta.finish == "abort":
        raise Unavailable("the request was aborted")
    vector = delta.choice.pooled[:dimensions]
    length = math.hypot(*vector)
    if not math.isfinite(length):
        raise CallError("the model's hidden state is not finite", 500)
    return [value / length for value in vector] if normalize and length else vector
