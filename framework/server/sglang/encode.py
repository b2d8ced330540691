"""/encode"""

from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.scoring.embedder import Embedder, EmbedOptions, Pooling
from framework.server.sglang.bodies import Inputs, RequestBatch
from framework.server.wire import Exchange


class EncodeBody(Inputs, kw_only=True):
    pooling: Pooling | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False


class Encode(Exchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        asked = convert(body, EncodeBody)
        batch = self._batch = RequestBatch(body, asked, frontend, request_id, samples=False)
        super().__init__(frontend, body, batch.name)
        self.field_names = {"prompt": batch.field}
        if any(batch.images):
            raise RequestError("image_data", "is not supported in embeddings")
        options = EmbedOptions(
            pooling=asked.pooling,
            normalize=asked.normalize,
            dimensions=asked.dimensions,
            prompt_name=asked.prompt_name,
            truncate=asked.truncate,
        )
        self._embedder = Embedder(frontend, options)
        self.jobs = self._embedder.jobs(
            batch.prompts,
            batch.field,
            cache_salt=asked.salt,
            priority=asked.priority,
            data_parallel_rank=asked.data_parallel_rank,
        )
        batch.choose_adapters(self.jobs)
        for job, name in zip(self.jobs, batch.names, strict=True):
            job.name = name

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        replies = [
            {
                "embedding": self._embedder.vector(delta),
                "meta_info": {
                    "id": delta.choice.admitted.job.name,
                    "prompt_tokens": len(delta.choice.prompt),
                    "cached_tokens": delta.choice.cached_tokens,
                    "weight_version": delta.choice.weight_version,
                    "e2e_latency": call.seconds,
                },
            }
            for delta in deltas
        ]
        return replies[0] if self._batch.single else replies
