"""With speculation, one output holds a run of tokens. A reply must not show that (F24)."""

import asyncio

import pytest

from framework.frontend.metrics import Metrics
from framework.protocol import Stats, TokenLogprobs
from framework.server.openai.completions import Completions
from tests.frontend.scripted import EOS_ID, ScriptedEngine

TEXT = "abc STOP def"


async def reply(folder, run, ending, fields):
    engine = ScriptedEngine(folder)
    body = {"prompt": "Hi", "logprobs": 0, "max_tokens": 99, "return_token_ids": True} | fields
    exchange = Completions(engine.frontend, body, "name")
    call = await exchange.submit()
    tokens = engine.tokenizer.encode(TEXT, False) + [EOS_ID] * (ending == "stop")
    scores = [TokenLogprobs(-1.0 - place, [], [], []) for place in range(len(tokens))]
    for at in range(0, len(tokens), run):
        finish = ending if at + run >= len(tokens) else None
        engine.step(tokens[at : at + run], finish, logprobs=scores[at : at + run])
    whole = exchange.whole(call, await call.collect())
    return whole["choices"][0], whole["usage"]


@pytest.mark.parametrize("ending", ["stop", "length"])
@pytest.mark.parametrize(
    ("fields", "text", "count"),
    [
        ({"stop": "STOP"}, "abc ", 8),
        ({"stop": "STOP", "include_stop_str_in_output": True}, "abc STOP", 8),
        ({"stop": " ", "min_tokens": 5}, "abc STOP", 9),
        ({"stop_regex": "[A-Z]{2}"}, "abc ST", 6),
    ],
)
def test_f24_a_stop_cuts_a_run_at_its_own_token(tmp_path, ending, fields, text, count):
    single, *runs = (asyncio.run(reply(tmp_path, n, ending, fields)) for n in (1, 3, 5, 99))
    choice, usage = single
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    assert usage["completion_tokens"] == len(choice["token_ids"]) == count
    assert choice["logprobs"]["token_logprobs"] == [-1.0 - place for place in range(count)]
    assert runs == [single] * 3


def test_drafts_and_the_host_tier_are_reported_only_when_in_use():
    metrics = Metrics()
    metrics.stats = Stats(steps=1)
    assert metrics.status_line().endswith("preemptions 0")
    host = {"host_total_pages": 10, "host_cached_pages": 4, "host_loaded_tokens": 32}
    metrics.stats = Stats(steps=2, drafted_tokens=8, accepted_tokens=6, **host)
    assert metrics.status_line().endswith("host KV 40%, loaded back 32 tok, drafts accepted 75%")
    lines = metrics.exposition().decode().splitlines()
    assert {"partita_drafted_tokens_total 8.0", "partita_accepted_tokens_total 6.0"} <= set(lines)
