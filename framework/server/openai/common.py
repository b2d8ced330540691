"""What OpenAI's routes share."""

import time
from typing import Any, Literal

from msgspec import Struct

from framework.frontend.call import Call
from framework.frontend.decoding import convert
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.request import Params, Prompt
from framework.protocol import LogprobsMode
from framework.server.wire import Exchange

# Fields that change nothing about a reply.
HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers; nothing to pad here


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Params, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    ebnf: str | None = None  # SGLang's name for `grammar`
    logprobs_mode: LogprobsMode = "raw"
    return_token_ids: bool = False
    rid: str | None = None


class OpenAIGeneration(Exchange):
    """A completion or a chat."""

    def read_common(self, body: GenerationBody, id_prefix: str) -> None:
        adapter = self.frontend.adapters.choose(body.model, body.lora_path)
        self._name = adapter or self.model.name
        self.request_id = body.rid or self.request_id
        self.stream = body.stream
        self.show_ids = body.return_token_ids or self.model.tokenizer is None
        self.show_prompt_ids = body.return_token_ids
        self._options = body.stream_options or StreamOptions()
        self._id, self._created = f"{id_prefix}-{self.request_id}", int(time.time())
        names = {}
        if body.ebnf is not None:
            if body.grammar is not None:
                raise RequestError("ebnf", "cannot be used with grammar")
            body.grammar, names["grammar"] = body.ebnf, "ebnf"
        if body.response_format and body.response_format.type != "text":
            if body.json_schema is not None:
                raise RequestError("response_format", "cannot be used with json_schema")
            body.json_schema = _schema(body.response_format)
            names["json_schema"] = "response_format"
        self.field_names = names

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
            chunk["usage"] = usage(call)
        return chunk

    def usage_chunk(self, kind: str, call: Call) -> dict[str, Any] | None:
        if not self._options.include_usage:
            return None
        return self.envelope(kind, []) | {"usage": usage(call)}


def read_body(body: Any, kind: type[Any]) -> Any:
    if isinstance(body, dict):
        body = {key: value for key, value in body.items() if key not in HARMLESS}
    return convert(body, kind)


def read_prompts(value: Any, field: str, frontend: Frontend) -> list[Prompt]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise RequestError(field, "must be a text, a list of token ids, or a list of either")
    if value and not isinstance(value[0], str | list):
        return [convert(value, list[int], field)]
    try:
        frontend.gate.check_count(len(value))
    except RequestError as error:
        raise error.renamed({"prompt": field}) from None
    return list(convert(value, list[str | list[int]], field))


def usage(call: Call) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = {id(choice.admitted): choice for choice in reversed(call.choices)}.values()
    prompt = sum(len(choice.prompt) for choice in firsts)
    completion = sum(len(choice.tokens) for choice in call.choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
    }


def _schema(wanted: ResponseFormat) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise RequestError("response_format.json_schema.schema", "is required")
    return wanted.json_schema.schema
