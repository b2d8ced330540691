"""Text, stops, model defaults and logprobs, on every route."""

import pytest

from tests.server.agents import both_ways
from tests.server.routes import CHAT, COMPLETIONS, GENERATE, ask, body_for, every_route

SPLIT = "añ 龘𓀀 z"
COLOURS = "red, green, blue"


@every_route
def test_f6_characters_split_over_tokens(tiny, route):
    (whole,) = ask(tiny, route, stream=True, regex=SPLIT, max_tokens=40)
    assert (whole.text, whole.reason) == (SPLIT, "stop")
    for count in range(1, len(SPLIT.encode())):
        options = {"regex": SPLIT, "max_tokens": count}
        expected = SPLIT.encode()[:count].decode(errors="replace")
        for stream in (False, True):
            assert ask(tiny, route, stream=stream, **options)[0].text == expected


def test_f6_with_a_trained_vocabulary(smol):
    assert ask(smol, COMPLETIONS, stream=True, regex=SPLIT, max_tokens=40)[0].text == SPLIT


@every_route
@both_ways
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": ["en, b"]}, "red, gre"),
        ({"stop": ["blues"]}, COLOURS),
        ({"stop": ["blue"]}, "red, green, "),
        ({"stop": "Hi"}, COLOURS),  # only in the prompt
        ({"stop": ["blue", ", "], "include_stop_str_in_output": True}, "red, "),
        ({"stop_regex": "g[a-z]+n"}, "red, green"),
    ],
)
def test_f7_stop_strings(tiny, route, stream, fields, text):
    (answer,) = ask(tiny, route, stream=stream, regex=COLOURS, max_tokens=40, **fields)
    assert (answer.text, answer.reason) == (text, "stop")


def test_f7_a_stop_string_frees_the_engine(tiny):
    before = tiny.metrics()["generated_tokens_total"]
    letter = tiny.ok("/tokenize", {"prompt": "a"})["tokens"][0]
    fields = {"logit_bias": {letter: 100}, "stop": "aaa", "max_tokens": 8000}
    assert ask(tiny, COMPLETIONS, **fields)[0].ids == (letter,) * 3
    assert len(ask(tiny, COMPLETIONS, min_tokens=7, **fields)[0].ids) == 7
    tiny.wait_until_idle()
    assert tiny.metrics()["generated_tokens_total"] - before < 8000


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
def test_f12_generation_config(guarded, route):
    def answer(**fields):
        return ask(guarded, route, max_tokens=8, **fields)[0]

    for eos in (2, 30):  # both survive the override of min_p
        ended = answer(logit_bias={eos: 100})
        assert (ended.ids, ended.text, ended.reason) == ((eos,), "", "stop")
    assert answer(logit_bias={30: 100}, ignore_eos=True).reason == "length"
    assert len(answer(logit_bias={30: 100}, min_tokens=3).ids) == 4
    greedy = answer(temperature=0, ignore_eos=True)
    assert answer(ignore_eos=True) == greedy
    filtered = answer(top_k=0, seed=1, ignore_eos=True)
    assert filtered == answer(top_k=0, min_p=0.5, seed=1, ignore_eos=True)
    assert answer(top_k=0, min_p=0, seed=1, ignore_eos=True) not in (greedy, filtered)


@every_route
def test_stop_token_ids_and_special_tokens(tiny, route):
    fields = {"logit_bias": {0: 100}, "max_tokens": 2}
    assert ask(tiny, route, **fields)[0].text == ""
    assert ask(tiny, route, skip_special_tokens=False, **fields)[0].text == "<|bos|><|bos|>"
    (answer,) = ask(tiny, route, stop_token_ids=[0], ignore_eos=True, **fields)
    assert (answer.ids, answer.reason) == ((0,), "stop")


@every_route
@pytest.mark.parametrize("field", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_reach_the_sampler(tiny, route, field):
    fields = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    (plain,), (penalised,) = ask(tiny, route, **fields), ask(tiny, route, **fields, **{field: 2})
    assert len(set(penalised.ids)) > len(set(plain.ids))


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (COMPLETIONS, {"logprobs": 5}),
        (CHAT, {"logprobs": True, "top_logprobs": 5}),
        (GENERATE, {"return_logprob": True, "top_logprobs_num": 5}),
    ],
)
def test_f13_minus_infinity_is_written_as_a_number(tiny, route, fields):
    body = body_for(route, regex="7") | fields | {"logprobs_mode": "processed"}
    reply = tiny.post(route, body)
    assert reply.json and reply.body.count(b"-9999.0") >= 4


@both_ways
def test_f13_f14_prompt_logprobs_whole_chunked_and_cached(tiny, reference, stream):
    long = [2 + (7 * i + stream) % 250 for i in range(300)]
    for ids in ([40], [40, 41, 42], long, long):
        body = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 0, "stream": stream}
        reply = tiny.post(COMPLETIONS, body)
        (choice,) = (reply.events[0] if stream else reply.json)["choices"]
        first, *scores = choice["logprobs"]["token_logprobs"]
        expected = reference(ids).logprobs[range(len(ids) - 1), ids[1:]]
        assert first is None and scores == pytest.approx(expected.tolist(), abs=1e-3)
        assert {len(values) for values in choice["logprobs"].values()} == {len(ids)}
        assert choice["text"] == tiny.ok("/detokenize", {"tokens": ids})["text"]


def test_a_cache_salt_keeps_callers_apart(tiny):
    def cached(salt):
        body = {"prompt": list(range(100, 200)), "max_tokens": 1, "cache_salt": salt}
        return tiny.ok(COMPLETIONS, body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 96, 0]
