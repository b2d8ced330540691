"""Reading `key=value` arguments, around the traps of Hydra's grammar."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from framework.config.convert import HIDDEN, SECRET_KEYS
from framework.errors import ConfigError

# The grammar rejects commas, apostrophes and most scripts, and expands ${...}.
LITERAL_KEYS = ("prompt", *SECRET_KEYS)
# The grammar would turn the name 1.10 into the number 1.1, and reject many file names.
TEXT_KEYS = (
    "model.path",
    "model.revision",
    "model.served_name",
    "input",
    "output",
    "cache_dir",
    "recipe",
    "workload.path",
    "task.url",
    "hydra.run.dir",
    "hydra.sweep.dir",
    "task.reference.model.path",
    "task.reference.model.revision",
)

_ARGUMENT = re.compile(r"(\+{0,2})([\w./-]+)=(.*)", re.DOTALL)
_DELETION = re.compile(r"~([\w.-][\w./-]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Assignment:
    key: str
    text: str  # the value as typed
    adds: bool = False  # written +key=value, so the key may be new
    deletes: bool = False  # written ~key, or ~key=value

    def __str__(self) -> str:
        if self.deletes:
            return f"~{self.key}" + (f"={self.text}" if self.text and not self.literal else "")
        return f"{'+' * self.adds}{self.key}={self.text}"

    @property
    def literal(self) -> bool:
        return self.key in LITERAL_KEYS

    @property
    def swept(self) -> bool:
        return not (self.literal or self.deletes) and self.parse().is_sweep_override()

    def parse(self) -> Override:
        try:
            return OverridesParser.create().parse_override(f"{self.key}={self.text}")
        except RecursionError:
            raise ConfigError(f"{self.key}: the value nests too deeply") from None
        except HydraException:
            if self.key in TEXT_KEYS and not re.search(r"""[,'"\\]""", self.text):
                return Assignment(self.key, f'"{self.text}"').parse()  # it can mean only itself
            raise ConfigError(f"{self.key}: {self.quoting_advice()}") from None

    def value(self) -> Any:
        parsed = self.parse()
        if parsed.is_sweep_override():
            raise ConfigError(
                f"{self.key} has several values. To run each, add -m. For a list, write "
                f"{self.key}=[a,b]. For one piece of text, {self.quoting_advice()}"
            )
        value = parsed.value()
        return self.text if self.key in TEXT_KEYS and isinstance(value, int | float) else value

    def quoting_advice(self) -> str:
        inner = self.text.replace('"', r"\"")
        quoted = shlex.quote(f'"{inner}"')
        return f"quote the value twice, for the shell and for Hydra: {self.key}={quoted}"


def as_override(key: str, value: Any) -> str:
    """The argument that gives `key` exactly this value."""
    return f"{key}={_as_text(value)}"


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return QuotedString(escape_interpolation(value), Quote.double).with_quotes()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_text, value))}]"
    return json.dumps(value)


def escaped(value: Any) -> Any:
    """Escape ${...} in a value or a whole tree, so that it reads back from YAML unchanged."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return escape_interpolation(value) if isinstance(value, str) else value


def escape_interpolation(text: str) -> str:
    """OmegaConf expands ${...}, and reads the backslashes before one as escapes."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def hide_keys(text: str) -> str:
    """For what is saved or shown: a key or password may also have come inside another value."""
    text = re.sub(r"""((?:api|admin)_key\s*:\s*)("[^"]*"|'[^']*'|[^,}]+)""", rf"\1{HIDDEN}", text)
    return re.sub(r"((?:\.url|\.storage)=).*[@?].*", rf"\1{HIDDEN}", text)


def read_assignments(arguments: Sequence[str]) -> list[Assignment]:
    assignments: list[Assignment] = []
    for index, argument in enumerate(arguments):
        if match := _ARGUMENT.fullmatch(argument):
            assignments.append(Assignment(match[2], match[3], adds=bool(match[1])))
        elif match := _DELETION.fullmatch(argument):
            assignments.append(Assignment(match[1], match[2] or "", deletes=True))
        else:
            raise ConfigError(_explain_stray(arguments[index:], assignments))
    return assignments


def _explain_stray(rest: Sequence[str], before: list[Assignment]) -> str:
    if not before or before[-1].deletes:
        return f"{rest[0]!r} is not key=value; write for example task=serve model.path=<folder>"
    last = before[-1]
    if last.literal:  # the stray words may be part of a secret, so they are not shown
        return (
            f'what follows {last.key} is not key=value; quote a value with spaces: {last.key}="..."'
        )
    words = takewhile(lambda word: not _ARGUMENT.fullmatch(word), rest)
    whole = Assignment(last.key, " ".join([last.text, *words]))
    return f"{rest[0]!r} is not key=value. If it is part of {last.key}, {whole.quoting_advice()}"
