"""/tokenize and /detokenize"""

import asyncio
from typing import Any

from msgspec import Struct

from framework.frontend.checks import check_token_ids
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.frontend.request import Job, Params, Prompt
from framework.server.connection import Connection
from framework.server.openai.chat import split_chat
from framework.server.openai.common import read_prompts
from framework.server.state import State

# Callers count tokens to learn that a text is too long, so the context is no bound here.
MOST_TOKENS = 2**21


class TokenizeBody(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    prompt: str | list[str] | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    tokens: list[Any]
    skip_special_tokens: bool = True


async def tokenize(state: State, connection: Connection) -> None:
    frontend, body = state.frontend, await connection.json()
    chat = None
    if isinstance(body, dict) and body.get("messages") is not None:
        chat, body = split_chat(body)
    asked = convert(body, TokenizeBody)
    frontend.adapters.choose(asked.model)
    if (chat is None) == (asked.prompt is None):
        raise RequestError("prompt", "give exactly one of prompt and messages")
    prompts: list[Prompt] = [chat] if chat else read_prompts(asked.prompt, "prompt", frontend)
    jobs = [
        Job(prompt=prompt, params=Params(), add_special_tokens=asked.add_special_tokens)
        for prompt in prompts
        if prompt != ""
    ]
    encoded = iter(await frontend.gate.encode(jobs, MOST_TOKENS))
    ids = [[] if prompt == "" else next(encoded).ids for prompt in prompts]
    several = isinstance(asked.prompt, list)
    await connection.reply(
        {
            "tokens": ids if several else ids[0],
            "count": list(map(len, ids)) if several else len(ids[0]),
            "max_model_len": frontend.ready.max_len,
        }
    )


async def detokenize(state: State, connection: Connection) -> None:
    model, asked = state.frontend.model, convert(await connection.json(), DetokenizeBody)
    state.frontend.adapters.choose(asked.model)
    tokenizer = model.tokenizer_for("tokens")
    several = bool(asked.tokens) and isinstance(asked.tokens[0], list)

    def decode() -> list[str]:
        lists = convert(asked.tokens if several else [asked.tokens], list[list[int]], "tokens")
        for ids in lists:
            check_token_ids("tokens", ids, model.vocabulary)
        return [tokenizer.decode(ids, asked.skip_special_tokens) for ids in lists]

    texts = await asyncio.to_thread(decode)
    text = texts if several else texts[0]
    await connection.reply({"text": text, "prompt": text})  # SGLang's name, and vLLM's
