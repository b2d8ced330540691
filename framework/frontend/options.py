"""The fields that OpenAI's, vLLM's and SGLang's callers send, over HTTP and in Python alike."""

import json
from typing import Any, Literal

from msgspec import Struct, structs

from framework.frontend.chat.messages import Chat
from framework.frontend.errors import RequestError
from framework.frontend.model import ServedModel
from framework.frontend.request import Params
from framework.protocol import LogprobsMode

# Fields that change nothing about a reply.
HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "guided_decoding_backend"}
)
Schema = dict[str, Any] | str
_GUIDED = ("json", "regex", "choice", "grammar")


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Options(Params, kw_only=True):
    logprobs_mode: LogprobsMode = "raw"
    response_format: ResponseFormat | None = None
    ebnf: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def settle_grammar(self) -> dict[str, str]:
        """Move a grammar to its field of `Params`. Returns the caller's name for that field."""
        own = structs.asdict(self.structured_outputs or StructuredOutputs())
        own["json_object"] = {"type": "object"} if own["json_object"] else None
        given = {f"structured_outputs.{kind}": (kind, value) for kind, value in own.items()}
        given |= {f"guided_{kind}": (kind, getattr(self, f"guided_{kind}")) for kind in _GUIDED}
        given |= {"ebnf": ("grammar", self.ebnf), "response_format": ("json", self._schema())}
        names = [name for name, (_, value) in given.items() if value is not None]
        direct = [
            name for name in ("json_schema", "regex", "grammar") if getattr(self, name) is not None
        ]
        if not names:
            return {}
        if others := names[1:] + direct:
            raise RequestError(names[0], f"cannot be used with {others[0]}")
        kind, value = given[names[0]]
        if kind == "choice":
            if not any(value):
                raise RequestError(names[0], "needs at least one text")
            spelt = (json.dumps(text, ensure_ascii=False) for text in value)
            kind, value = "grammar", f"start: {' | '.join(spelt)}"
        field = "json_schema" if kind.startswith("json") else kind
        setattr(self, field, value)
        return {field: names[0]}

    def _schema(self) -> dict[str, Any] | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise RequestError("response_format.json_schema.schema", "is required")
        return wanted.json_schema.schema


class ChatExtras(Struct, kw_only=True):
    """What a chat takes beside its conversation and `Options`."""

    max_completion_tokens: int | None = None
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    echo: bool = False
    modalities: list[str] = []

    def apply(self, params: Params, chats: list[Chat], model: ServedModel) -> dict[str, str]:
        """Set fields of `params` and `chats`. Returns the caller's names for those of `params`."""
        if set(self.modalities) - {"text"}:
            raise RequestError("modalities", "only text is supported")
        for chat in chats:
            set_effort(chat, model, self.reasoning_effort)
        if self.max_completion_tokens is None:
            return {}
        params.max_tokens = self.max_completion_tokens
        return {"max_tokens": "max_completion_tokens"}


def set_effort(chat: Chat, model: ServedModel, effort: str | None) -> None:
    """Pass a reasoning effort to the template. The chat's own variables win."""
    if effort is not None:
        variables = model.chat_dialect().effort_variables(effort)
        chat.chat_template_kwargs = variables | chat.chat_template_kwargs


def take_fields(fields: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
    """Remove the fields that `kind` has from `fields`, and return them."""
    return {key: fields.pop(key) for key in kind.__struct_encode_fields__ if key in fields}
