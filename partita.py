"""Partita's Python API. docs/python.md describes it; all other modules are internal."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from framework.control import Memory
from framework.errors import ConfigError, PartitaError
from framework.factory.embedded import EmbeddedService
from framework.frontend import arguments
from framework.frontend.choice import Delta
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.frontend.reply_view import ReplyView
from framework.frontend.results import Generation, Logprob, ToolCall, generation
from framework.frontend.scoring.embedder import Embedder, EmbedOptions
from framework.frontend.scoring.ranking import Ranked, check_top_n, ranked
from framework.frontend.scoring.scorer import PairOptions, Scorer, Texts
from framework.frontend.training import ALL_MEMORY

__all__ = [
    "LLM",
    "ConfigError",
    "Generation",
    "Logprob",
    "PartitaError",
    "Ranked",
    "RequestError",
    "ToolCall",
]

_Prompts = str | Sequence[int] | Iterable[str | Sequence[int]]
_Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A running model, configured as on the command line: `LLM("model=qwen3_8b", "tp=2")`.

    Its methods may be called from several threads at once, and their requests share batches.
    """

    def __init__(self, *overrides: str) -> None:
        self._service = EmbeddedService(overrides)
        self._depth = self._service.frontend.limits.json_depth
        self._close = weakref.finalize(self, self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompts: _Prompts,
        *,
        request_id: str = "",
        progress: bool | None = None,
        **params: Any,
    ) -> list[Generation]:
        """Continue each prompt, a text or token ids. Gives `n` results a prompt, in order."""
        keywords = arguments.read_keywords(params, self._depth)
        jobs = keywords.jobs(arguments.read_prompts(prompts, self._depth))
        return _results(self._service.run(jobs, request_id, progress), keywords)

    async def generate_async(
        self, prompts: _Prompts, *, request_id: str = "", **params: Any
    ) -> list[Generation]:
        """`generate` for any event loop. Cancelling it frees its requests."""
        keywords = arguments.read_keywords(params, self._depth)
        jobs = keywords.jobs(arguments.read_prompts(prompts, self._depth))
        return _results(await self._service.run_async(jobs, request_id), keywords)

    def chat(
        self,
        messages: _Conversation | Iterable[_Conversation],
        *,
        request_id: str = "",
        progress: bool | None = None,
        **params: Any,
    ) -> list[Generation]:
        """Reply to one conversation of OpenAI-style messages, or to each of many."""
        chats = arguments.read_chats(messages, params, self._depth)
        extras = arguments.read_extras(params, self._depth)
        keywords = arguments.read_keywords(params, self._depth)
        extras.apply(keywords, chats, self._service.frontend.model)
        deltas = self._service.run(keywords.jobs(chats, extras.top_logprobs), request_id, progress)
        for index, delta in enumerate(deltas):
            view = ReplyView(extras, chats[index // keywords.n])
            delta.reasoning, delta.text = view(delta)
        return _results(deltas, keywords)

    def embed(
        self,
        prompts: _Prompts,
        *,
        pooling: Literal["last", "mean", "cls"] | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        model: str | None = None,
        lora_path: str | None = None,
        progress: bool | None = None,
    ) -> list[list[float]]:
        """One vector a prompt, pooled from the model's final hidden states.

        By default it is pooled and normalised as the checkpoint says.
        """
        if pooling not in (None, "last", "mean", "cls"):
            raise RequestError("pooling", f"must be last, mean or cls, not {pooling!r}")
        options = EmbedOptions(
            pooling=pooling, normalize=normalize, prompt_name=prompt_name, truncate=truncate
        )
        embedder = Embedder(self._service.frontend, options)
        given = arguments.read_prompts(prompts, self._depth)
        jobs = embedder.jobs(given, "prompts", model=model, lora_path=lora_path)
        return list(map(embedder.vector, self._service.run(jobs, "", progress)))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Ranked]:
        """The documents with their scores, the best first. `options` are those of /v1/rerank."""
        check_top_n(convert(top_n, int, "top_n") if top_n is not None else None)
        asked = arguments.read_value(options, PairOptions, "", self._depth)
        queries = Texts([arguments.read_value(query, str, "query", self._depth)], "query")
        if not (texts := arguments.read_value(documents, list[str], "documents", self._depth)):
            return []
        scorer = Scorer(self._service.frontend, queries, Texts(texts, "documents"), asked)
        return ranked(texts, scorer.scores(self._service.run(scorer.jobs, "", progress)), top_n)

    def abort(self, request_id: str | None = None) -> None:
        """End the requests with this id, or all of them. They return what they have so far."""
        self._service.abort(request_id)

    def pause(self, mode: Literal["in_place", "retract", "abort"] = "in_place") -> None:
        """Stop stepping. Running requests keep their KV, give it up, or are aborted."""
        self._service.wait(self._service.frontend.pause(mode))

    def resume(self) -> None:
        self._service.wait(self._service.frontend.resume())

    def update_weights(
        self,
        weights: str | os.PathLike[str] | bytes | Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        version: str | None = None,
    ) -> None:
        """Take a checkpoint's weights, or any of the model's tensors under their names there.

        It waits for running requests, unless generation is paused.
        """
        named = None if version is None else convert(version, str, "version")
        self._service.update_weights(weights, named)

    def sleep(self, *memory: Memory) -> None:
        """Free the device memory of "kv_cache" or "weights", or by default of both."""
        self._service.wait(self._service.training.sleep(_memory(memory)))

    def wake(self, *memory: Memory) -> None:
        """Take back the memory that `sleep` freed. Requests run once all of it is back."""
        self._service.wait(self._service.training.wake(_memory(memory)))

    def close(self) -> None:
        """End the model's processes. It also happens when the object or the program ends."""
        self._close()


def _memory(names: Sequence[Memory]) -> list[Memory]:
    return convert(list(names or ALL_MEMORY), list[Memory], "memory")


def _results(deltas: list[Delta], asked: arguments.Keywords) -> list[Generation]:
    return [generation(d, asked.with_logprobs, asked.with_prompt_logprobs) for d in deltas]
