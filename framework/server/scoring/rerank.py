"""/v1/rerank"""

from typing import Any, Literal

from msgspec import Struct

from framework.frontend.call import Call
from framework.frontend.choice import Delta
from framework.frontend.frontend import Frontend
from framework.frontend.scoring.ranking import check_top_n, ranked
from framework.frontend.scoring.scorer import PairOptions, Scorer, Texts
from framework.server.scoring.common import ScoringExchange
from framework.server.wire import read_body


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(PairOptions, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: int | None = None
    return_documents: bool = True
    rank_fields: list[Literal["text"]] = []
    truncation: bool = False  # Jina's name for `truncate`


class Rerank(ScoringExchange):
    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        asked = read_body(body, RerankBody)
        self.read_common(asked, "documents")
        check_top_n(asked.top_n)
        asked.truncate |= asked.truncation
        self._texts = [each if isinstance(each, str) else each.text for each in asked.documents]
        texts = Texts([asked.query], "query"), Texts(self._texts, "documents")
        self._asked, self._scorer = asked, Scorer(frontend, *texts, asked)
        self.jobs = self._scorer.jobs

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        results = []
        for each in ranked(self._texts, self._scorer.scores(deltas), self._asked.top_n):
            shown = {"document": {"text": each.document}} if self._asked.return_documents else {}
            results.append({"index": each.index, "relevance_score": each.score, **shown})
        reply = self.envelope("rerank", call)
        meta = {"tokens": {"input_tokens": reply["usage"]["prompt_tokens"]}}  # Cohere's usage
        return reply | {"results": results, "meta": meta}
