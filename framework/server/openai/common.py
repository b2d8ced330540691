"""What OpenAI's routes share."""

import time
from typing import Any

from msgspec import Struct

from framework.frontend.call import Call
from framework.frontend.checks import check_range
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.model import ServedModel
from framework.frontend.options import Options
from framework.frontend.request import Prompt
from framework.protocol import LogprobsRequest
from framework.server.wire import Exchange, check_name, finite


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers; nothing to pad here


class GenerationBody(Options, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    rid: str | None = None
    request_id: str | None = None


class OpenAIGeneration(Exchange):
    """A completion or a chat."""

    _usage_read = -1

    def read_common(self, body: GenerationBody, id_prefix: str) -> None:
        self._name = self.reply_name(body.model, body.lora_path)
        check_name("rid", body.rid)
        check_name("request_id", body.request_id)
        self.request_id = body.rid or body.request_id or self.request_id
        self.stream = body.stream
        self.show_ids = body.return_token_ids or self.model.tokenizer is None
        self.show_prompt_ids = body.return_token_ids
        self._options = body.stream_options or StreamOptions()
        self._id, self._created = f"{id_prefix}-{self.request_id}", int(time.time())
        self.field_names, self._prompt_top = body.settle_grammar(), body.prompt_logprobs
        if body.prompt_logprobs is not None:
            if body.stream:
                raise RequestError("prompt_logprobs", "cannot be used with stream")
            most = min(self.frontend.limits.logprobs, self.model.vocabulary)
            check_range("prompt_logprobs", body.prompt_logprobs, 0, most, "server.limits.logprobs")

    def wanted_logprobs(
        self, body: GenerationBody, top: int | None, echo: bool = False
    ) -> LogprobsRequest | None:
        """The reply and the prompt share one logprobs request, which takes the larger `top`."""
        if top is None and self._prompt_top is None:
            return None
        # A negative `top` goes on to the gate, which refuses it.
        most = top if top is not None and top < 0 else max(top or 0, self._prompt_top or 0)
        scores_prompt = echo or self._prompt_top is not None
        return LogprobsRequest(
            top=most, mode=body.logprobs_mode, prompt_from=1 if scores_prompt else None
        )

    def prompt_logprobs(self, choice: Choice) -> dict[str, Any]:
        """vLLM's field, if it was asked for. A token outside the likeliest has no known rank."""
        if self._prompt_top is None:
            return {}
        entries: list[Any] = [None]
        for token, score in zip(choice.prompt[1:], choice.prompt_logprobs, strict=False):
            ranks = {each: rank for rank, each in enumerate(score.top_ids, 1)}
            top = zip(score.top_ids[: self._prompt_top], score.top_logprobs, strict=False)
            entries.append(
                {
                    str(each): {
                        "logprob": finite(logprob),
                        "rank": ranks.get(each),
                        "decoded_token": self.model.token_text(each),
                    }
                    for each, logprob in ((token, score.logprob), *top)
                }
            )
        return {"prompt_logprobs": entries}

    async def submit(self) -> Call:
        self._call = await super().submit()
        return self._call

    def envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        envelope: dict[str, Any] = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._name,
            "choices": choices,
        }
        if choices and choices[0]["finish_reason"]:  # a stream says it once for each choice
            version = self._call.choices[choices[0]["index"]].weight_version
            envelope["metadata"] = {"weight_version": version}
        return envelope

    def chunk(self, kind: str, call: Call, choice: dict[str, Any]) -> dict[str, Any]:
        chunk = self.envelope(kind, [choice])
        if self._options.include_usage and self._options.continuous_usage_stats:
            if self._usage_read != call.reads:  # once a read, since `usage` visits every choice
                self._usage, self._usage_read = usage(call), call.reads
            chunk["usage"] = self._usage
        return chunk

    def usage_chunk(self, kind: str, call: Call) -> dict[str, Any] | None:
        if not self._options.include_usage:
            return None
        return self.envelope(kind, []) | {"usage": usage(call)}


def read_prompts(value: Any, field: str, frontend: Frontend) -> list[Prompt]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise RequestError(field, "must be a text, a list of token ids, or a list of either")
    if value and not isinstance(value[0], str | list):
        return [convert(value, list[int], field)]
    frontend.gate.check_count(len(value), field)
    return list(convert(value, list[str | list[int]], field))


def usage(call: Call) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt, completion = call.token_counts()
    firsts = {id(choice.admitted): choice for choice in reversed(call.choices)}.values()
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }


def input_usage(call: Call) -> dict[str, int]:
    """The usage of a call that embeds or scores, and so writes no reply."""
    tokens, _ = call.token_counts()
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def logprob_entries(model: ServedModel, delta: Delta, top: int | None = None) -> list[Any]:
    """Each new token with its `top` alternatives, in the shape of chat and Responses."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = model.token_text(token), model.token_bytes(token)
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    return [
        entry(token, score.logprob)
        | {"top_logprobs": list(map(entry, score.top_ids[:top], score.top_logprobs))}
        for token, score in zip(delta.tokens, delta.logprobs, strict=True)
    ]
