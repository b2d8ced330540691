"""How models write tool calls and thoughts: the options of conf/tool_form and reasoning_form."""

import re
from typing import Literal

from framework.config.values import Section, Text
from framework.errors import ConfigError


class ToolForm(Section, frozen=True, kw_only=True):
    """A reply with calls is `begin`, each `call` with `between` before the next, then `end`."""

    name: str
    call: Text  # holds {name} and {arguments}, and may hold {index}
    style: Literal["object", "json", "tags", "literals"]  # object: the name is in the JSON too
    openers: tuple[Text, ...]  # calls follow any of these
    begin: str = ""
    between: str | None = ""  # None: one call a reply
    end: str = ""
    fillers: tuple[Text, ...] = ()  # may come between calls and after them
    bare: bool = False  # a reply may start with a call that has no opener
    head: Text | None = None  # a regex from opener to arguments, if models vary `call` there
    argument: str = ""  # holds {key} and {value}, and may hold {is_string}
    separator: str = ""  # between two arguments
    item: Text | None = None  # lists and objects are nested tags, and this is an entry's key
    quote: Text | None = None  # around strings that have no escapes; None: as in Python or JSON
    sorted_keys: bool = False
    call_id: Text | None = None  # what the template needs as a past call's id
    tokens: tuple[Text, ...] = ()  # added tokens that look like neither <this> nor [THIS]
    signs: tuple[Text, ...] = ()  # all are in a template that asks for this form
    reasoning: Text | None = None  # the reasoning form whose messages hold these calls

    def __post_init__(self) -> None:
        where = f"tool_form/{self.name}.yaml"
        if not re.fullmatch(r"(?s).*\{name\}.*\{arguments\}.*", self.call):
            raise ConfigError(f"{where}: call must hold {{name}}, then {{arguments}}")
        if not self.openers:
            raise ConfigError(f"{where}: openers must list the text that starts a call")
        shape = {"tags": r"\S.*\{key\}.+\{value\}\s*\S.*", "literals": r"\{key\}[=:] ?\{value\}"}
        if self.style in shape:
            if not re.fullmatch(shape[self.style], self.argument, re.DOTALL):
                example = "<{key}>{value}</arg>" if self.style == "tags" else "{key}={value}"
                raise ConfigError(f"{where}: argument must be like {example}")
            if not self.call.partition("{arguments}")[2].strip():
                raise ConfigError(f"{where}: call needs text after {{arguments}}, to end them")
        nested = re.fullmatch(r"(.+)\{key\}(.+)\{value\}\1.+\{key\}\2", self.argument)
        if self.item and not (self.style == "tags" and nested):
            raise ConfigError(f"{where}: item needs tags like <{{key}}>{{value}}</{{key}}>")
        try:
            if self.head and "name" not in re.compile(self.head).groupindex:
                raise ConfigError(f"{where}: head needs a group (?P<name>...)")
        except re.error as error:
            raise ConfigError(f"{where}: head is not a regex: {error}") from None


class Messages(Section, frozen=True, kw_only=True):
    """For a reply that is a row of messages, each with a header that says what it holds."""

    start: Text  # before every header but the first, which follows the prompt
    header_end: Text
    end: Text
    answers: tuple[Text, ...]  # the headers of content, the usual one first

    def __post_init__(self) -> None:
        if not self.answers:
            raise ConfigError("a reasoning form's messages.answers must list a header")


class Switch(Section, frozen=True, kw_only=True):
    """A template's variable that turns thinking on and off, and its values."""

    variable: Text
    enabled: Text
    disabled: Text


class ReasoningForm(Section, frozen=True, kw_only=True):
    name: str
    begin: Text
    end: Text
    messages: Messages | None = None
    bare_end: bool = False  # a reply without a thought may start with `end`
    switch: Switch | None = None
    signs: tuple[Text, ...] = ()  # all are in a template that builds these markers from parts
    tokens: tuple[Text, ...] = ()  # added tokens that look like neither <this> nor [THIS]
