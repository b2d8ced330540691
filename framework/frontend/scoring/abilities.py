"""What a checkpoint can do besides generating, and how it wants its texts."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from framework.architecture import Architecture, Encoder, ModelConfig
from framework.errors import ConfigError
from framework.frontend.errors import RequestError
from framework.frontend.scoring.frames import Frame
from framework.frontend.tokenizer import Tokenizer
from framework.spec.pooler import MODULES, Pooler

Use = Literal["generate", "embed", "score", "classify"]

ROUTES: dict[Use, tuple[str, ...]] = {
    "generate": (
        *("/v1/completions", "/v1/chat/completions"),
        *("/v1/responses", "/v1/messages", "/generate"),
    ),
    "embed": ("/v1/embeddings", "/encode"),
    "score": ("/v1/rerank", "/v1/score"),
    "classify": ("/classify",),
}
VERBS = {"generate": "generate", "embed": "embed", "score": "score pairs", "classify": "classify"}

# The prompt that Qwen3-Reranker was trained on, from its model card.
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
BEFORE_PAIR = f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n"
AFTER_PAIR = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, kw_only=True)
class Abilities:
    generates: bool = True
    is_encoder: bool = False
    pooler: Pooler | None = None
    judge: Frame | None = None  # Qwen3-Reranker's prompt around a pair
    yes_no: tuple[int, ...] = ()  # the tokens whose odds are the score under `judge`
    has_own_prompt: bool = False  # it expects pairs in a prompt that Partita does not know
    padding_id: int | None = None  # a decoder's classifier reads the last token before these
    # As sentence-transformers saved them.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    similarity: str = "cosine"

    @property
    def labels(self) -> tuple[str, ...]:
        return self.pooler.labels if self.pooler else ()

    @property
    def uses(self) -> list[Use]:
        if self.labels:
            scores = len(self.labels) == 1 and not self.has_own_prompt
        else:
            embeds = self.pooler or not self.generates
            scores = bool(self.yes_no or (embeds and self.similarity in ("cosine", "dot")))
        able: dict[Use, bool] = {
            "generate": self.generates,
            "embed": not self.labels,
            "score": scores,
            "classify": bool(self.labels),
        }
        return [use for use in able if able[use]]

    def check(self, use: Use) -> None:
        if use not in (uses := self.uses):
            routes = ", ".join(route for each in uses for route in ROUTES[each])
            problem = f"this model cannot {VERBS[use]}; it serves {routes}"
            if use == "score" and self.generates:
                problem += ". If it is Qwen3-Reranker, start it with model.reranker=qwen3"
            raise RequestError("model", problem)


def find_abilities(
    model: Architecture,
    values: dict[str, Any],
    tokenizer: Tokenizer | None,
    template: str,
    reranker: str | None,
) -> Abilities:
    """`template` is the source of the chat template, which may show that it is a reranker's."""
    config = ModelConfig(values)
    saved, is_encoder = config.section(MODULES), isinstance(model, Encoder)
    settings, judge = saved.section("settings"), None
    yes_no: tuple[int, ...] = ()
    prompts = {name: text or "" for name, text in settings.get("prompts", {}).items()}
    if reranker or (JUDGE[:40] in template and tokenizer):
        if is_encoder or not tokenizer or not (model.generates or model.pooler):
            raise ConfigError(
                f"model.reranker={reranker} needs a decoder with a head and a tokenizer"
            )
        before, after = (tokenizer.encode(text, False) for text in (BEFORE_PAIR, AFTER_PAIR))
        judge = Frame(before, [], after)
        if model.generates:
            yes_no = _yes_no(tokenizer)
    templated = "message" in saved.section("transformer").get("modality_config", ())
    names_documents = bool(re.search(r"['\"]document['\"]", template))
    return Abilities(
        generates=model.generates,
        is_encoder=is_encoder,
        pooler=model.pooler,
        judge=judge,
        yes_no=yes_no,
        has_own_prompt=(templated or names_documents) and not judge,
        padding_id=None if is_encoder else config.get("pad_token_id"),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
        lower_case=bool(saved.section("transformer").get("do_lower_case")),
        similarity=settings.get("similarity_fn_name", "cosine"),
    )


def _yes_no(tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = tuple(token for word in ("yes", "no") for token in tokenizer.encode(word, False))
    if len(ids) != 2:
        raise ConfigError('model.reranker=qwen3 needs a tokenizer with the tokens "yes" and "no"')
    return ids
