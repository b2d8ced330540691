"""Embeddings: the job that asks for one, and the vector that it gives."""

import math
from typing import Literal

from framework.frontend.choice import Delta
from framework.frontend.errors import CallError, Unavailable
from framework.frontend.request import Job, Params, Prompt

Pooling = Literal["last", "mean"]


def pooling_jobs(
    prompts: list[Prompt], pooling: Pooling, salt: str, priority: int, replica: int | None = None
) -> list[Job]:
    params = Params(max_tokens=0, cache_salt=salt, priority=priority, data_parallel_rank=replica)
    return [Job(prompt=prompt, params=params, pooling=pooling) for prompt in prompts]


def embedding(delta: Delta, normalize: bool, dimensions: int | None = None) -> list[float]:
    if delta.finish == "abort":
        raise Unavailable("the request was aborted")
    vector = delta.choice.pooled[:dimensions]
    length = math.hypot(*vector)
    if not math.isfinite(length):
        raise CallError("the model's hidden state is not finite", 500)
    return [value / length for value in vector] if normalize and length else vector
