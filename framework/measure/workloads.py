"""The requests of a workload: drawn from a seed, or read from the user's file."""

import logging
import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from msgspec import structs

from framework.config.measuring import WorkloadConfig
from framework.errors import ConfigError
from framework.files import read_jsonl
from framework.frontend.chat.messages import Chat
from framework.frontend.request import Params

logger = logging.getLogger(__name__)

ORDINARY_TOKENS = range(300, 32000)  # in every common vocabulary, and special in none
PREFIX_GROUPS = 8
TURN_TOKENS = 512  # the mean of what each later turn adds to its prompt
WARM_UP_TOKENS, WARM_UP_TURNS = 16, 2
LINE_FORMS = '{"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
CLOSED_LOOP = "{} cannot be combined with workload.turns, since a turn waits for the one before"
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")
# Labels, and what the benchmark sets itself.
UNSENT_FIELDS = {"id", "custom_id", "metadata", "user", "model", "stream", "stream_options"}
SENT_FIELDS = {
    *Params.__struct_fields__,
    *Chat.__struct_fields__,
    *("prompt", "response_format", "reasoning_effort", "logprobs", "top_logprobs"),
} - UNSENT_FIELDS
DRAWN_FIELDS = {"prompt", "messages", *LENGTH_FIELDS}
# Under ignore_eos, these leave a reply at its full length.
NEUTRAL_FIELDS = {"prompt", "max_tokens", "ignore_eos", "temperature", "top_p", "top_k"}
NEUTRAL_FIELDS |= {"presence_penalty", "logit_bias", "logprobs"}


@dataclass(frozen=True)
class Request:
    fields: dict[str, Any]  # of an OpenAI completion or chat
    place: str  # names it in an error
    follows: bool = False  # a later turn, which the client of the request before it sends

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.fields else "/v1/completions"

    @property
    def forced_tokens(self) -> int | None:
        """The length of the reply, when nothing may end it early."""
        plain = self.fields.keys() <= NEUTRAL_FIELDS
        return self.fields["max_tokens"] if plain and self.fields.get("ignore_eos") else None


class Workload:
    """Making one checks its keys and reads its file."""

    def __init__(
        self,
        config: WorkloadConfig,
        seed: int,
        vocabulary: int | None,
        adapters: Collection[str] = (),
    ) -> None:
        self.config, self._seed = config, seed
        self._tokens = ORDINARY_TOKENS
        if vocabulary and vocabulary < ORDINARY_TOKENS.stop:
            self._tokens = range(min(ORDINARY_TOKENS.start, vocabulary // 4), vocabulary)
        self.is_synthetic = config.path is None
        if self.is_synthetic:
            self.requests = self._draw(config, f"{config.name}-{seed}")
        else:
            self.requests = _read(config, adapters)

    def warm_up(self) -> list[Request]:
        config = self.config
        if not self.is_synthetic:
            return [_shortened(each) for each in self.requests[: config.clients]]
        brief = structs.replace(
            config,
            requests=min(config.clients, config.requests or config.clients),
            output_tokens=min(config.output_tokens, WARM_UP_TOKENS),
            turns=min(config.turns or 1, WARM_UP_TURNS),
        )
        return self._draw(brief, f"warm-{config.name}-{self._seed}")

    def unseen(self, requests: list[Request]) -> list[Request]:
        """Drawn requests with other tokens, for a server whose cache cannot be flushed."""
        tokens = self._tokens
        other = dict(zip(tokens, random.sample(tokens, len(tokens)), strict=True))
        return [
            replace(
                each, fields=each.fields | {"prompt": [other[t] for t in each.fields["prompt"]]}
            )
            for each in requests
        ]

    def check_fits(self, max_len: int) -> None:
        """Text is left to the server, which has the tokenizer."""
        counted = [each for each in self.requests if isinstance(each.fields.get("prompt"), list)]
        sizes = {len(r.fields["prompt"]) + r.fields["max_tokens"]: r.place for r in counted}
        if (longest := max(sizes, default=0)) > max_len:
            raise ConfigError(
                f"{sizes[longest]} has a request of {longest} tokens, and the context holds "
                f"{max_len}; raise model.max_len, or shorten the workload"
            )

    def arrivals(self, rate: float) -> list[float]:
        """Seconds from the start. Given their number, Poisson arrivals are uniform in time."""
        generator, count = random.Random(f"arrivals-{self._seed}"), len(self.requests)
        later = sorted(generator.uniform(0, count / rate) for _ in range(count - 1))
        return [0.0, *later]

    def _draw(self, config: WorkloadConfig, seed: str) -> list[Request]:
        if config.prompt_tokens is None or config.requests is None:
            raise ConfigError(
                f"workload={config.name} needs workload.path=<file.jsonl>, or both "
                "workload.prompt_tokens and workload.requests"
            )
        if (config.turns or 1) > 1 and config.rate:
            raise ConfigError(CLOSED_LOOP.format("workload.rate"))
        extra = {key: value for key, value in (config.fields or {}).items() if value is not None}
        if unsent := sorted(extra.keys() - (SENT_FIELDS - DRAWN_FIELDS)):
            raise ConfigError(f"workload.fields.{unsent[0]} is not a field that a workload can set")
        generator = random.Random(seed)

        def tokens(count: int) -> list[int]:
            return generator.choices(self._tokens, k=count)

        def around(mean: int) -> int:
            return max(1, round(mean * generator.uniform(1 - config.spread, 1 + config.spread)))

        prefixes = [tokens(config.prefix_tokens) for _ in range(PREFIX_GROUPS)]
        sampling = {"temperature": 1.0, "top_p": 1.0, "ignore_eos": True} | extra
        requests = []
        for _ in range(config.requests):
            prompt = generator.choice(prefixes)
            for turn in range(config.turns or 1):
                prompt = prompt + tokens(around(TURN_TOKENS if turn else config.prompt_tokens))
                fields = {"prompt": prompt, "max_tokens": around(config.output_tokens), **sampling}
                requests.append(Request(fields, f"workload={config.name}", follows=turn > 0))
        return requests


def _shortened(request: Request) -> Request:
    tokens = min(request.fields["max_tokens"], WARM_UP_TOKENS)
    fields = {key: value for key, value in request.fields.items() if key != "min_tokens"}
    return replace(request, fields=fields | {"max_tokens": tokens})


def _read(config: WorkloadConfig, adapters: Collection[str]) -> list[Request]:
    assert config.path
    if config.prompt_tokens or config.prefix_tokens or config.spread:
        raise ConfigError(
            "workload.path goes with workload=file, and without workload.prompt_tokens, "
            "workload.prefix_tokens or workload.spread"
        )
    if config.turns or config.fields:
        raise ConfigError("workload.turns and workload.fields are for drawn requests, not a file")
    requests, unknown = [], set()
    for place, value in read_jsonl(config.path, "workload.path"):
        fields = _fields(value, place)
        lengths = [fields.pop(name) for name in LENGTH_FIELDS if name in fields]
        length = lengths[0] if lengths else config.output_tokens
        if isinstance(length, float) and length.is_integer():  # as pandas writes a column with gaps
            length = int(length)
        if type(length) is not int or length < 1:
            raise ConfigError(f"{place}: max_tokens must be a whole number from 1")
        unknown |= fields.keys() - SENT_FIELDS - UNSENT_FIELDS
        sent = {key: value for key, value in fields.items() if key in SENT_FIELDS}
        if (model := str(fields.get("model"))) in adapters:
            sent["model"] = model
        requests.append(Request(sent | {"max_tokens": length}, place))
    if unknown:
        logger.warning("workload.path: these fields are not sent: %s", sorted(unknown))
    if (config.requests or 0) > len(requests):
        logger.warning("workload.requests repeats the file, so the prefix cache will hit more")
    return list(islice(cycle(requests), config.requests or len(requests)))


def _fields(value: Any, place: str) -> dict[str, Any]:
    """The lines that task=generate reads: a prompt, a chat, or a line of an OpenAI batch."""
    if isinstance(value, dict):
        fields = value["body"] if isinstance(value.get("body"), dict) else value
    else:
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
        fields = {"messages" if is_chat else "prompt": value}
    fields = {key: item for key, item in fields.items() if item is not None}
    match fields.get("prompt"), fields.get("messages"):
        case str(text), None if text:
            return fields
        case list(ids), None if ids and all(type(each) is int for each in ids):
            return fields
        case None, list(turns) if turns and all(isinstance(t, dict) and "role" in t for t in turns):
            return fields
    raise ConfigError(f"{place}: use {LINE_FORMS}")
