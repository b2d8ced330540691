"""Reading a checkpoint's config.json."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from framework.errors import ConfigError

_REQUIRED: Any = object()


class ModelConfig:
    """config.json, in which a null counts as absent and a fault names its key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.asked: set[str] = set()  # the keys that a family has looked for

    def with_defaults(self, **defaults: Any) -> "ModelConfig":
        return self._view(defaults | self.values)

    def with_values(self, **values: Any) -> "ModelConfig":
        """The config as some layers see it. None takes a key away."""
        return self._view(self.values | values)

    def _view(self, values: Mapping[str, Any]) -> "ModelConfig":
        """Other values, whose reads still count as reads of this config."""
        config = ModelConfig(values)
        config.asked = self.asked
        return config

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return self.values.get(key, default)

    def section(self, key: str) -> "ModelConfig":
        """A nested mapping, such as a tower's config. It is empty if absent."""
        if not isinstance(values := self.get(key, {}), Mapping):
            self.refuse(key, "a mapping")
        return ModelConfig(values)

    def ignore(self, *keys: str) -> None:
        """Mark keys as known to leave the arithmetic alone."""
        self.asked.update(keys)

    def size(self, *keys: str, default: int = _REQUIRED) -> int:
        """A positive whole number, under the first of `keys` that is present."""
        self.asked.update(keys)
        key = next((key for key in keys if key in self.values), keys[0])
        value = self.get(key, default)
        if value is _REQUIRED:
            raise ConfigError(f"the model's config.json lacks {key}")
        if key in self.values and (type(value) is not int or value < 1):
            self.refuse(key, "a positive whole number")
        return int(value)

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float):
            self.refuse(key, "a number")
        return float(value)

    def choice(self, key: str, options: Mapping[str, Any], default: str) -> Any:
        """Read a key, and map its value through `options`."""
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            self.refuse(key, f"one of {', '.join(options)}")
        return options[value]

    def by_layer(self, key: str, options: Mapping[Any, Any], default: Sequence[Any]) -> list[Any]:
        """Read a list with one entry a layer, and map each entry through `options`."""
        count, entries = self.size("num_hidden_layers"), self.get(key) or default
        if not isinstance(entries, list) or len(entries) < count or set(entries) - set(options):
            self.refuse(key, f"a list of {' or '.join(map(str, options))} for {count} layers")
        return [options[entry] for entry in entries[:count]]

    def require(self, **values: Any) -> None:
        """Keys that may only be absent or have these values."""
        for key, value in values.items():
            if self.get(key, value) != value:
                self.refuse(key, json.dumps(value))

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise ConfigError(
            f"the model's config.json has {key}={self.get(key)!r}; it must be {wanted}"
        )
