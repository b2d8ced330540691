"""A score for each pair of a query and a document, or for each label of a text."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from framework.config.server import EXPANDED_BYTES
from framework.frontend.checks import check_range
from framework.frontend.choice import Delta
from framework.frontend.errors import CallError, RequestError, Unavailable
from framework.frontend.frontend import Frontend
from framework.frontend.request import Job, Params
from framework.frontend.scoring.abilities import USUAL_INSTRUCTION
from framework.frontend.scoring.embedder import (
    Embedder,
    EmbedOptions,
    InputType,
    pooled,
    pooling_params,
)
from framework.frontend.scoring.frames import pair_frame, text_frame
from framework.frontend.scoring.truncation import Truncator, places_in
from framework.protocol import LogprobsRequest
from framework.spec.pooler import ScoreActivation


class ScoreOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    lora_path: str | None = None
    activation: ScoreActivation | None = None  # None: the checkpoint's own
    truncate: bool = False
    truncate_prompt_tokens: int | None = None
    cache_salt: str = ""
    priority: int = 0
    data_parallel_rank: int | None = None

    def placement(self, frontend: Frontend) -> dict[str, Any]:
        """The fields of `Params` that say where and when its jobs run."""
        return {
            "lora_path": frontend.adapters.choose(self.model, self.lora_path),
            "cache_salt": self.cache_salt,
            "priority": self.priority,
            "data_parallel_rank": self.data_parallel_rank,
        }


class PairOptions(ScoreOptions, kw_only=True):
    instruction: str | None = None
    max_tokens_per_doc: int | None = None


class Texts(NamedTuple):
    values: Sequence[str]
    field: str


def activated(logits: list[float], activation: ScoreActivation) -> list[float]:
    if activation == "softmax":
        odds = [math.exp(logit - max(logits)) for logit in logits]
        return [each / sum(odds) for each in odds]
    if activation == "sigmoid":
        return [math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))) for logit in logits]
    return logits


def classifying_jobs(frontend: Frontend, texts: Texts, options: ScoreOptions) -> list[Job]:
    model, places = frontend.model, places_in(texts.field, len(texts.values))
    model.abilities.check("classify")
    frontend.gate.check_count(len(texts.values), texts.field)
    truncator = _truncator(frontend, options, texts.field)
    params = pooling_params(**options.placement(frontend))
    encoded = truncator.encode(texts.values, places)
    frame = text_frame(model.tokenizer_for(texts.field))
    prompts = (truncator.one(ids, frame, place) for ids, place in zip(encoded, places, strict=True))
    return [_classifying(frontend, prompt, params) for prompt in prompts]


class Scorer:
    """Scores documents against one query, or each against its own. `__init__` tokenises."""

    def __init__(
        self, frontend: Frontend, queries: Texts, documents: Texts, options: PairOptions
    ) -> None:
        self._frontend, self._options = frontend, options
        self._abilities = abilities = frontend.model.abilities
        abilities.check("score")
        frontend.gate.check_count(len(documents.values), documents.field)
        if len(queries.values) not in (1, len(documents.values)):
            raise RequestError(
                queries.field, f"needs one text, or one for each of {documents.field}"
            )
        if options.instruction is not None and not abilities.judge:
            raise RequestError("instruction", "this model takes none")
        if options.activation == "softmax":
            raise RequestError("activation", "a pair has one score, so use sigmoid or none")
        if options.max_tokens_per_doc is not None:
            check_range("max_tokens_per_doc", options.max_tokens_per_doc, 1, math.inf)
        self._queries, self._by_pairs = len(queries.values), abilities.labels or abilities.yes_no
        if self._by_pairs:
            self.jobs = self._pair_jobs(queries, documents)
        else:
            self.jobs = self._embedding_jobs(queries, "query")
            self.jobs += self._embedding_jobs(documents, "document")

    def scores(self, deltas: list[Delta]) -> list[float]:
        abilities = self._abilities
        usual: ScoreActivation = "none"
        if abilities.pooler and abilities.labels:
            found, usual = [pooled(delta)[0] for delta in deltas], abilities.pooler.activation
        elif self._by_pairs:
            found, usual = list(map(_log_odds, deltas)), "sigmoid"
        else:
            vectors = list(map(self._embedder.vector, deltas))
            queries, documents = vectors[: self._queries], vectors[self._queries :]
            found = [
                sum(map(operator.mul, queries[at % len(queries)], document))
                for at, document in enumerate(documents)
            ]
        return activated(found, self._options.activation or usual)

    def _pair_jobs(self, queries: Texts, documents: Texts) -> list[Job]:
        frontend, options, abilities = self._frontend, self._options, self._abilities
        firsts, seconds = [abilities.default_prompt + q for q in queries.values], documents.values
        if abilities.judge:
            instruction = options.instruction or abilities.default_prompt or USUAL_INSTRUCTION
            firsts = [
                f"<Instruct>: {instruction}\n<Query>: {q}\n<Document>:" for q in queries.values
            ]
            seconds = [f" {document}" for document in seconds]
        frame = abilities.judge or pair_frame(frontend.model.tokenizer_for(queries.field))
        answers = int(not abilities.labels)  # a yes or no needs a position too
        truncator = _truncator(
            frontend, options, documents.field, answers, options.max_tokens_per_doc
        )
        places = places_in(documents.field, len(seconds))
        encoded = truncator.encode([*firsts, *seconds], [queries.field] * len(firsts) + places)
        params, jobs = pooling_params(**options.placement(frontend)), []
        params.max_tokens, params.temperature = answers, 0.0
        most = room = frontend.limits.expanded_bytes or EXPANDED_BYTES
        for at, (second, place) in enumerate(zip(encoded[len(firsts) :], places, strict=True)):
            first, second = encoded[at % len(firsts)], second[: options.max_tokens_per_doc]
            ids, boundary = truncator.pair(first, second, frame, place, bool(abilities.judge))
            if (room := room - 4 * len(ids)) < 0:  # each pair has a copy of the query
                problem = f"make over {most} bytes of inputs (server.limits.expanded_bytes)"
                raise RequestError(documents.field, problem)
            if answers:
                wanted = LogprobsRequest(token_ids=abilities.yes_no)
                jobs.append(Job(prompt=ids, params=params, logprobs=wanted))
            else:
                jobs.append(_classifying(frontend, ids, params, boundary))
        return jobs

    def _embedding_jobs(self, texts: Texts, kind: InputType) -> list[Job]:
        options, kept = self._options, self._options.truncate_prompt_tokens
        if kind == "document" and options.max_tokens_per_doc:
            most = self._frontend.ready.max_len if kept is None or kept == -1 else kept
            kept = min(options.max_tokens_per_doc, most)
        embed = EmbedOptions(
            normalize=True if self._abilities.similarity == "cosine" else None,
            input_type=kind,
            truncate=options.truncate,
            truncate_prompt_tokens=kept,
        )
        self._embedder = Embedder(self._frontend, embed)
        return self._embedder.jobs(texts.values, texts.field, **options.placement(self._frontend))


def _truncator(
    frontend: Frontend, options: ScoreOptions, field: str, spare: int = 0, each: int | None = None
) -> Truncator:
    cuts, kept = options.truncate or each is not None, options.truncate_prompt_tokens
    return Truncator(frontend.model, frontend.ready.max_len - spare, cuts, kept, field)


def _classifying(frontend: Frontend, ids: list[int], params: Params, boundary: int = 0) -> Job:
    abilities = frontend.model.abilities
    assert abilities.pooler
    while len(ids) > 1 and ids[-1] == abilities.padding_id and not abilities.pooler.folders:
        ids.pop()
    modes = abilities.pooler.modes
    return Job(prompt=ids, params=params, pooling=modes, pool_head=True, second_segment=boundary)


def _log_odds(delta: Delta) -> float:
    if delta.finish == "abort":
        raise Unavailable("the request was aborted")
    yes, no = delta.logprobs[0].requested
    if not math.isfinite(yes - no):
        raise CallError("the model's logits are not finite", 500)
    return yes - no
