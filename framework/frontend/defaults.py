"""What generation_config.json asks for, when a request does not say."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from framework.errors import ConfigError
from framework.frontend.checks import check_range
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.frontend.sampling import RANGES


class Defaults(Struct, frozen=True, kw_only=True):
    eos_token_id: int | tuple[int, ...] = ()
    max_new_tokens: int | None = None
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else self.eos_token_id

    def sampling(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in RANGES}
        return values if self.do_sample else values | {"temperature": 0.0}


def read_defaults(
    model_config: Mapping[str, Any], stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Defaults:
    """The user's overrides, over generation_config.json, over config.json's EOS ids."""
    known = [field.name for field in structs.fields(Defaults)]
    if unknown := overrides.keys() - set(known):
        raise ConfigError(
            f"model.generation_overrides.{min(unknown)}: use one of {', '.join(known)}"
        )
    values = {"eos_token_id": model_config.get("eos_token_id")}
    values |= {key: value for key, value in stored.items() if value is not None}
    if "temperature" in overrides:
        values.pop("do_sample", None)
    try:
        defaults = convert(values | dict(overrides), Defaults)
        for name, bounds in RANGES.items():
            check_range(name, getattr(defaults, name), *bounds)
        if defaults.max_new_tokens is not None:
            check_range("max_new_tokens", defaults.max_new_tokens, 1, 2**31)
    except RequestError as error:
        raise ConfigError(
            f"the generation defaults have {error}; set model.generation_overrides.{error.field}"
        ) from None
    return defaults
