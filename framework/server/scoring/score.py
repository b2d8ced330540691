"""/v1/score"""

from typing import Any

from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.request import as_list
from framework.frontend.scoring.scorer import PairOptions, Scorer, Texts
from framework.server.scoring.common import ScoringExchange
from framework.server.wire import read_body


class ScoreBody(PairOptions, kw_only=True):
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None

    def either(self, *fields: str) -> Texts:
        given = [field for field in fields if getattr(self, field) is not None]
        if len(given) != 1:
            raise RequestError(fields[0], f"give exactly one of {' and '.join(fields)}")
        return Texts(as_list(getattr(self, given[0])), given[0])


class Score(ScoringExchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        asked = read_body(body, ScoreBody)
        queries, documents = asked.either("text_1", "queries"), asked.either("text_2", "documents")
        self.read_common(asked, documents.field)
        self._scorer = Scorer(frontend, queries, documents, asked)
        self.jobs = self._scorer.jobs

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        scores = enumerate(self._scorer.scores(deltas))
        data = [{"index": index, "object": "score", "score": score} for index, score in scores]
        return self.envelope("score", call) | {"data": data}
