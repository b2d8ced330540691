"""What the scoring routes share."""

import time
from typing import Any

from framework.frontend.call import Call
from framework.frontend.scoring.scorer import ScoreOptions
from framework.server.openai.common import input_usage
from framework.server.wire import Exchange


class ScoringExchange(Exchange):
    def read_common(self, asked: ScoreOptions, field: str) -> None:
        self._name = self.reply_name(asked.model, asked.lora_path)
        self.field_names = {"prompt": field}

    def envelope(self, kind: str, call: Call) -> dict[str, Any]:
        return {
            "id": f"{kind}-{self.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self._name,
            "usage": input_usage(call),
        }
