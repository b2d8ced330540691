"""Embeddings: the jobs that ask for them, and the vectors that those give."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from framework.frontend.checks import check_range
from framework.frontend.choice import Delta
from framework.frontend.errors import CallError, RequestError, Unavailable, shown
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.request import Job, Params, Prompt
from framework.frontend.scoring.frames import Frame, text_frame
from framework.frontend.scoring.truncation import Truncator, places_in
from framework.spec.pooler import Mode

Pooling = Literal["last", "mean", "cls"]
InputType = Literal["query", "document", "passage", "search_query", "search_document"]


class EmbedOptions(Struct, kw_only=True):
    """None takes the checkpoint's own."""

    pooling: Pooling | None = None
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: InputType | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None


def pooling_params(**fields: Any) -> Params:
    """`fields` are those of `Params` that say where and when a prompt runs."""
    return convert(fields | {"max_tokens": 0}, Params)


def pooled(delta: Delta) -> list[float]:
    if delta.finish == "abort":
        raise Unavailable("the request was aborted")
    if not math.isfinite(sum(delta.choice.pooled)):
        raise CallError("the model's hidden state is not finite", 500)
    return delta.choice.pooled


class Embedder:
    def __init__(self, frontend: Frontend, options: EmbedOptions) -> None:
        self._model, self._max_len, self._options = frontend.model, frontend.ready.max_len, options
        self._model.abilities.check("embed")
        own = self._model.abilities.pooler
        if own and options.pooling and own.modes != (options.pooling,):
            own = None  # its further layers were trained on another vector
        self._own = own
        self._modes: tuple[Mode, ...] = own.modes if own else (options.pooling or "last",)
        usual = own.normalize if own else True
        self._normalize = usual if options.normalize is None else options.normalize
        if options.dimensions is not None:
            width = own.width if own else self._model.hidden
            check_range("dimensions", options.dimensions, 1, width)

    def jobs(self, prompts: Sequence[Prompt], field: str, **fields: Any) -> list[Job]:
        """One job for each prompt. This may tokenise, so it belongs in a thread."""
        options, prefix = self._options, self._prefix()
        if not self._model.abilities.pooler:
            kept = options.truncate_prompt_tokens
            kept = -1 if options.truncate and kept is None else kept
            params = pooling_params(truncate_prompt_tokens=kept, **fields)
            return [Job(prompt=each, params=params, pooling=self._modes) for each in prompts]
        params, head = pooling_params(**fields), self._own is not None
        truncator = Truncator(
            self._model, self._max_len, options.truncate, options.truncate_prompt_tokens, field
        )
        places = places_in(field, len(prompts))
        texts = {at: prefix + each for at, each in enumerate(prompts) if isinstance(each, str)}
        tokenizer, skipped = self._model.tokenizer, 0
        frame = text_frame(tokenizer) if tokenizer else Frame([], [], [])
        encoded = iter(
            truncator.encode([*texts.values()], [places[at] for at in texts]) if texts else ()
        )
        if texts and prefix and self._own and self._own.skips_prompt:
            skipped = len(frame.before) + len(truncator.encode([prefix], [field])[0])
        jobs = []
        for prompt, place in zip(prompts, places, strict=True):
            first = 0
            if isinstance(prompt, str):
                prompt = truncator.one(next(encoded), frame, place)
                first = max(0, min(skipped, len(prompt) - 1))
            elif options.prompt_name or options.input_type:
                raise RequestError(place, "must be a text, to take a prompt")
            elif isinstance(prompt, list):  # it has its special tokens, and a cut keeps the last
                end = max(0, len(prompt) - len(frame.after))
                prompt = truncator.one(prompt[:end], Frame([], [], prompt[end:]), place)
            jobs.append(
                Job(
                    prompt=prompt,
                    params=params,
                    pooling=self._modes,
                    pool_head=head,
                    pool_from=first,
                )
            )
        return jobs

    def vector(self, delta: Delta) -> list[float]:
        vector = pooled(delta)[: self._options.dimensions]
        length = math.hypot(*vector) if self._normalize else 0
        return [value / length for value in vector] if length else vector

    def _prefix(self) -> str:
        """The checkpoint's prompt that goes before each text."""
        abilities = self._model.abilities
        name, kind = self._options.prompt_name, self._options.input_type
        if name is not None and kind is not None:
            raise RequestError("prompt_name", "cannot be used with input_type")
        if name is not None and name not in abilities.prompts:
            known = ", ".join(abilities.prompts) or "none"
            raise RequestError("prompt_name", f"the model has no {shown(name)}; it has {known}")
        names = [name] if name is not None else []
        if kind is not None:
            names = ["query"] if kind.endswith("query") else ["document", "passage", "corpus"]
        found = [abilities.prompts[each] for each in names if each in abilities.prompts]
        return next(filter(None, found), "") if found else abilities.default_prompt
