"""Reading the bodies of /generate and /encode, in which most fields may be given per prompt."""

from typing import Any

from msgspec import Struct, structs

from framework.frontend.checks import LONGEST_SALT, check_length
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.images.sources import ImageSource
from framework.frontend.json_input import convert
from framework.frontend.request import Embedded, Job, Params, Prompt, as_list
from framework.server.wire import check_name

SAMPLING_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "grammar": "ebnf",
    "include_stop_str_in_output": "no_stop_trim",
}
_OUR_NAMES = {theirs: ours for ours, theirs in SAMPLING_NAMES.items()}
_HARMLESS_SAMPLING = ("spaces_between_special_tokens", "stream_interval")
# SGLang ignores unknown fields at the top level. Ignoring these would give a wrong reply.
_UNSUPPORTED = (
    *("return_hidden_states", "custom_logit_processor", "session_params"),
    *("video_data", "audio_data"),
)
_PROMPT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}  # lists around a single prompt
_TOP_LEVEL = {"cache_salt", "priority", "data_parallel_rank"}
_ADAPTER_FIELDS = {"model", "lora_path"}
_MISPLACED = (set(Params.__struct_fields__) | set(_OUR_NAMES)) - _TOP_LEVEL - _ADAPTER_FIELDS


class Inputs(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    input_embeds: list[Any] | None = None
    image_data: str | list[str | list[str] | None] | None = None
    rid: str | list[str] | None = None
    cache_salt: str = ""
    extra_key: str = ""  # SGLang's other way to keep caches apart
    priority: int = 0
    data_parallel_rank: int | None = None
    model: str | None = None
    lora_path: str | list[str | None] | None = None

    @property
    def salt(self) -> str:
        return f"{self.cache_salt}\0{self.extra_key}" if self.extra_key else self.cache_salt


class RequestBatch:
    def __init__(
        self, body: Any, inputs: Inputs, frontend: Frontend, request_id: str, *, samples: bool
    ) -> None:
        """`samples` says whether the route reads `sampling_params`."""
        for field, value in body.items():
            if field in _UNSUPPORTED and (any(value) if isinstance(value, list) else value):
                raise RequestError(field, "is not supported")
            if field in _MISPLACED and value is not None:
                problem = "belongs in sampling_params" if samples else "is not supported by /encode"
                raise RequestError(field, problem)
        for name in as_list(inputs.rid or []):
            check_name("rid", name)
        check_length("cache_salt", inputs.salt, LONGEST_SALT)  # before each prompt gets a copy
        given = [field for field in _PROMPT_DEPTHS if getattr(inputs, field) is not None]
        if len(given) != 1:
            raise RequestError("text", "give exactly one of text, input_ids and input_embeds")
        self.field = given[0]
        value = getattr(inputs, self.field)
        self.single = _depth(value) <= _PROMPT_DEPTHS[self.field] and value != []
        frontend.gate.check_count(1 if self.single else len(value), self.field)
        self.prompts = [self._prompt(each) for each in ([value] if self.single else value)]
        self.images = self._images(inputs.image_data or None)
        # SGLang does not read `model` here, so a name that is no adapter's is no mistake.
        model = frontend.adapters.named_by(inputs.model)
        paths = self.each("lora_path", inputs.lora_path)
        self._adapters = [frontend.adapters.choose(model, path) for path in paths]
        self.name = inputs.rid if isinstance(inputs.rid, str) and inputs.rid else request_id
        if isinstance(inputs.rid, list):
            self.names = self.each("rid", inputs.rid)
        elif self.single:
            self.names = [self.name]
        else:
            self.names = [f"{self.name}_{index}" for index in range(len(self.prompts))]

    def choose_adapters(self, jobs: list[Job]) -> None:
        """Jobs that agree go on sharing their `Params`, which the gate checks only once."""
        shared: dict[tuple[int, str], Params] = {}
        originals = [job.params for job in jobs]  # alive to the end, so that no id is used twice
        for job, params, adapter in zip(jobs, originals, self._adapters, strict=True):
            if adapter:
                adapted = structs.replace(params, lora_path=adapter)
                job.params = shared.setdefault((id(params), adapter), adapted)

    def each(self, field: str, value: Any) -> list[Any]:
        """One value a prompt."""
        if not isinstance(value, list):
            return [value] * len(self.prompts)
        if len(value) != len(self.prompts):
            raise RequestError(field, f"has {len(value)} entries for {len(self.prompts)} prompts")
        return value

    def _images(self, given: Any) -> list[tuple[ImageSource, ...]]:
        """A batch has an entry for each prompt, or one image for all."""
        if not isinstance(given, list) or (self.single and not isinstance(given[0], list)):
            return [_sources(given, "image_data")] * len(self.prompts)
        entries = enumerate(self.each("image_data", given))
        return [_sources(entry, f"image_data[{index}]") for index, entry in entries]

    def _prompt(self, value: Any) -> Prompt:
        if self.field == "input_embeds":
            return Embedded(convert(value, list[list[float]], self.field))
        return value if self.field == "text" else convert(value, list[int], self.field)


def read_sampling(values: dict[str, Any], inputs: Inputs) -> Params:
    ours = {name: getattr(inputs, name) for name in _TOP_LEVEL} | {"cache_salt": inputs.salt}
    for key, value in values.items():
        if key in SAMPLING_NAMES:
            raise RequestError(key, f"is not a sampling parameter; use {SAMPLING_NAMES[key]}")
        if key in _ADAPTER_FIELDS:
            raise RequestError(key, "belongs beside sampling_params, not in it")
        if key not in _HARMLESS_SAMPLING:
            ours[_OUR_NAMES.get(key, key)] = value
    try:
        return convert(ours, Params)
    except RequestError as error:
        raise error.renamed(SAMPLING_NAMES) from None


def _sources(given: Any, field: str) -> tuple[ImageSource, ...]:
    if not isinstance(given, list):
        return () if given is None else (ImageSource(given, field),)
    listed = ((index, each) for index, each in enumerate(given) if each is not None)
    return tuple(ImageSource(each, f"{field}[{index}]") for index, each in listed)


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list):
        depth, value = depth + 1, value[0] if value else None
    return depth
