"""/v1/embeddings"""

import base64
import struct
from typing import Any, Literal

from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.frontend import Frontend
from framework.frontend.scoring.embedder import Embedder, EmbedOptions
from framework.server.openai.common import input_usage, read_prompts
from framework.server.wire import Exchange, check_name, read_body


class EmbeddingBody(EmbedOptions, kw_only=True, forbid_unknown_fields=True):
    input: Any
    model: str | None = None
    lora_path: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    cache_salt: str = ""
    priority: int = 0
    data_parallel_rank: int | None = None
    rid: str | None = None
    request_id: str | None = None


class Embeddings(Exchange):
    field_names = {"prompt": "input"}

    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        asked = read_body(body, EmbeddingBody)
        check_name("rid", asked.rid)
        check_name("request_id", asked.request_id)
        super().__init__(frontend, body, asked.rid or asked.request_id or request_id)
        self._name = self.reply_name(asked.model, asked.lora_path)
        self._embedder = Embedder(frontend, asked)
        prompts = read_prompts(asked.input, "input", frontend)
        self.jobs = self._embedder.jobs(
            prompts,
            "input",
            cache_salt=asked.cache_salt,
            priority=asked.priority,
            data_parallel_rank=asked.data_parallel_rank,
            lora_path=frontend.adapters.choose(asked.model, asked.lora_path),
        )
        self._asked = asked

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        return {
            "object": "list",
            "model": self._name,
            "data": [
                {"object": "embedding", "index": index, "embedding": self._vector(delta)}
                for index, delta in enumerate(deltas)
            ],
            "usage": input_usage(call),
        }

    def _vector(self, delta: Delta) -> list[float] | str:
        vector = self._embedder.vector(delta)
        if self._asked.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
