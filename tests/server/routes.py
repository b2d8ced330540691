"""One request in the terms of each route, so that a fault is tested on all of them."""

from dataclasses import dataclass

import pytest

SGLANG_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "grammar": "ebnf",
    "include_stop_str_in_output": "no_stop_trim",
}
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
every_route = pytest.mark.parametrize("route", [COMPLETIONS, CHAT, GENERATE])


@dataclass
class Answer:
    text: str = ""
    ids: tuple = ()
    reason: str | None = None


def name_on(route, field):
    return SGLANG_NAMES.get(field, field) if route == GENERATE else field


def body_for(route, prompt="Hi", stream=False, **fields):
    if route == GENERATE:
        sampling = {name_on(route, field): value for field, value in fields.items()}
        key = "text" if isinstance(prompt, str) else "input_ids"
        return {key: prompt, "sampling_params": sampling, "stream": stream, "incremental": True}
    given = {"prompt": prompt}
    if route == CHAT:
        given = {"messages": [{"role": "user", "content": prompt}]}
    return given | fields | {"stream": stream, "return_token_ids": True}


def pieces(route, reply):
    """The index, text, ids and finish reason of each choice in a reply or an event."""
    if route == GENERATE:
        for index, part in enumerate(reply if isinstance(reply, list) else [reply]):
            reason = (part["meta_info"]["finish_reason"] or {}).get("type")
            yield part.get("index", index), part["text"], part["output_ids"], reason
        return
    for choice in reply["choices"]:
        message = choice.get("message", choice.get("delta"))
        text = choice["text"] if message is None else message.get("content", "")
        yield choice["index"], text, choice.get("token_ids", []), choice["finish_reason"]


def answers_in(route, reply, stream=False):
    assert reply.status == 200, reply.body
    answers = {}
    for part in reply.events if stream else [reply.json]:
        for index, text, ids, reason in pieces(route, part):
            old = answers.get(index, Answer())
            assert old.reason is None, "a choice went on after its end"
            answers[index] = Answer(old.text + text, (*old.ids, *ids), reason)
    return [answers[index] for index in range(len(answers))]


def ask(server, route, prompt="Hi", stream=False, **fields):
    """The answers, put together from the deltas if streamed."""
    reply = server.post(route, body_for(route, prompt, stream, **fields))
    return answers_in(route, reply, stream)
