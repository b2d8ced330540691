"""From the Python API's arguments to jobs."""

from collections.abc import Iterable, Mapping
from typing import Any

from framework.frontend.chat.messages import Chat, ChatOptions
from framework.frontend.decoding import check_plain, convert
from framework.frontend.request import Job, Params, Prompt
from framework.protocol import LogprobsMode, LogprobsRequest


class Keywords(Params, kw_only=True):
    logprobs: int | None = None
    prompt_logprobs: bool = False
    logprobs_mode: LogprobsMode = "raw"

    def jobs(self, prompts: list[Prompt]) -> list[Job]:
        wanted = None
        if self.logprobs is not None or self.prompt_logprobs:
            prompt_from = 1 if self.prompt_logprobs else None
            wanted = LogprobsRequest(
                top=self.logprobs or 0, mode=self.logprobs_mode, prompt_from=prompt_from
            )
        return [Job(prompt=prompt, params=self, logprobs=wanted) for prompt in prompts]


def read_keywords(keywords: dict[str, Any], max_depth: int) -> Keywords:
    check_plain(keywords, max_depth)
    return convert(_plain(keywords), Keywords)


def read_prompts(prompts: Any, max_depth: int) -> list[Prompt]:
    """A text, a list of token ids, or many of either."""
    given = _plain(prompts)
    check_plain(given, max_depth, "prompts")
    one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return list(convert([given] if one else given, list[str | list[int]], "prompts"))


def read_chats(messages: Any, keywords: dict[str, Any], max_depth: int) -> list[Prompt]:
    """One conversation or many. Their options are taken out of `keywords`."""
    options = {key: keywords.pop(key) for key in ChatOptions.__struct_fields__ if key in keywords}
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
