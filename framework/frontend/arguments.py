"""From the Python API's arguments to jobs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from framework.frontend.chat.messages import Chat
from framework.frontend.errors import RequestError
from framework.frontend.json_input import check_plain, convert
from framework.frontend.options import HARMLESS, ChatExtras, Options, take_fields
from framework.frontend.request import Job, Prompt
from framework.protocol import LogprobsRequest

T = TypeVar("T")


class Keywords(Options, kw_only=True):
    logprobs: int | bool | None = None
    prompt_logprobs: int | bool = False
    stream: Literal[False] = False

    @property
    def with_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    @property
    def with_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not False

    def jobs(self, prompts: Sequence[Prompt], top: int = 0) -> list[Job]:
        wanted = None
        if self.with_logprobs or self.with_prompt_logprobs:
            counts = [n for n in (top, self.logprobs, self.prompt_logprobs) if type(n) is int]
            wanted = LogprobsRequest(
                top=min(counts) if min(counts) < 0 else max(counts),  # the gate refuses a negative
                mode=self.logprobs_mode,
                prompt_from=1 if self.with_prompt_logprobs else None,
            )
        elif top:
            raise RequestError("top_logprobs", "needs logprobs=True")
        return [Job(prompt=prompt, params=self, logprobs=wanted) for prompt in prompts]


def read_keywords(keywords: dict[str, Any], max_depth: int) -> Keywords:
    check_plain(keywords, max_depth)
    read = convert({k: v for k, v in _plain(keywords).items() if k not in HARMLESS}, Keywords)
    read.settle_grammar()
    return read


def read_extras(keywords: dict[str, Any], max_depth: int) -> ChatExtras:
    """The fields of `ChatExtras`, which are taken out of `keywords`."""
    return read_value(take_fields(keywords, ChatExtras), ChatExtras, "", max_depth)


def read_value(value: Any, kind: type[T], field: str, max_depth: int) -> T:
    check_plain(given := _plain(value), max_depth, field)
    return convert(given, kind, field)


def read_prompts(prompts: Any, max_depth: int) -> list[Prompt]:
    """A text, a list of token ids, or many of either."""
    given = _plain(prompts)
    check_plain(given, max_depth, "prompts")
    one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return list(convert([given] if one else given, list[str | list[int]], "prompts"))


def read_chats(messages: Any, keywords: dict[str, Any], max_depth: int) -> list[Chat]:
    """One conversation or many. Their options are taken out of `keywords`."""
    options = take_fields(keywords, Chat)
    given = _plain(messages)
    many = isinstance(given, list) and given and isinstance(given[0], list)
    chats = [_plain(options) | {"messages": each} for each in (given if many else [given])]
    for chat in chats:
        check_plain(chat, max_depth)
    return [convert(chat, Chat) for chat in chats]


def _plain(value: Any) -> Any:
    """Arrays, tensors, generators and the openai package's messages, as lists and dicts."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump()
    return [_plain(item) for item in value] if isinstance(value, Iterable) else value
