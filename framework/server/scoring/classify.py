"""/classify"""

from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.frontend import Frontend
from framework.frontend.request import as_list
from framework.frontend.scoring.embedder import pooled
from framework.frontend.scoring.scorer import ScoreOptions, Texts, activated, classifying_jobs
from framework.server.scoring.common import ScoringExchange
from framework.server.wire import read_body


class ClassifyBody(ScoreOptions, kw_only=True):
    input: str | list[str]


class Classify(ScoringExchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        asked = read_body(body, ClassifyBody)
        self.read_common(asked, "input")
        self.jobs = classifying_jobs(frontend, Texts(as_list(asked.input), "input"), asked)
        self._activation = asked.activation

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        pooler, data = self.model.abilities.pooler, []
        assert pooler
        for index, logits in enumerate(map(pooled, deltas)):
            data.append(
                {
                    "index": index,
                    "label": pooler.labels[logits.index(max(logits))],
                    "probs": activated(logits, self._activation or pooler.activation),
                    "num_classes": len(logits),
                }
            )
        return self.envelope("classify", call) | {"data": data}
