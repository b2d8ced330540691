"""Bad input gets a 400 that names the field, before any stream opens."""

import pytest

from tests.server.routes import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    answers_in,
    ask,
    body_for,
    every_route,
    name_on,
)
from tests.support.checkpoints import VOCABULARY
from tests.support.server import assert_refused

PROMPT_FIELDS = [
    (COMPLETIONS, "prompt", "prompt"),
    (GENERATE, "text", "input_ids"),
    ("/v1/embeddings", "input", "input"),
    ("/encode", "text", "input_ids"),
]
BODY_ROUTES = [CHAT, "/tokenize", "/detokenize", "/abort_request", *(r for r, *_ in PROMPT_FIELDS)]


@pytest.mark.parametrize(("route", "text", "ids"), PROMPT_FIELDS)
def test_f1_f2_empty_prompts_and_foreign_ids(tiny, route, text, ids):
    before = tiny.metrics()["prompt_tokens_total"]
    for value in ("", ["ok", ""], []):
        assert_refused(tiny.post(route, {text: value}), text)
    for value in ([], [[5], []], [5, VOCABULARY], [-1], [2**70], [1.5], [True], [5] * 8193):
        assert_refused(tiny.post(route, {ids: value}), ids)
    assert tiny.metrics()["prompt_tokens_total"] == before
    assert tiny.post(route, {ids: [0]}).status == 200


@pytest.mark.parametrize("messages", [[], None, "Hi", [{}], [{"role": "user"}], [{"role": "king"}]])
def test_f1_bad_messages(tiny, messages):
    assert_refused(tiny.post(CHAT, {"messages": messages, "stream": True}), "messages")


@every_route
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"60000": 1}),
        ("logit_bias", {"5": 1e30}),
        ("logit_bias", {"five": 1}),
        ("stop_token_ids", [-3]),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", 1e300),
        ("seed", 2**64),
        ("n", 100_000_000),
        ("n", 0),
        ("max_tokens", -1),
        ("max_tokens", 2**64),
        ("min_tokens", 9000),
        ("stop", [""]),
        ("stop", ["x"] * 33),
        ("stop", "x" * 257),
        ("stop_regex", "a*"),
        ("stop_regex", "(a"),
        ("regex", "[0-9"),
        ("regex", "a" * 200_000),
        ("json_schema", {"type": "colour"}),
        ("json_schema", "{"),
        ("grammar", "root ::= missing"),
        ("grammar", "start: <|no_such_token|>"),
        ("beam_width", 4),
    ],
    ids=lambda value: str(value)[:20],
)
def test_f2_f3_f4_f23_bad_values(tiny, route, field, value):
    reply = tiny.post(route, body_for(route, stream=True, **{field: value}))
    assert_refused(reply, name_on(route, field))


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (COMPLETIONS, {"logprobs": 70000}, "logprobs"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "n"),
        (COMPLETIONS, {"prompt": "word " * 2_000_000}, "prompt"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"regex": "a", "json_schema": {}}, "json_schema"),
        (COMPLETIONS, {"regex": "a", "min_tokens": 3}, "min_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 70000}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 9000}, "max_completion_tokens"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (GENERATE, {"return_logprob": True, "top_logprobs_num": 70000}, "top_logprobs_num"),
        (GENERATE, {"return_logprob": True, "token_ids_logprob": [999]}, "token_ids_logprob"),
        (GENERATE, {"lora_path": "adapter"}, "lora_path"),
        (GENERATE, {"temperature": 0}, "temperature"),
        (GENERATE, {"input_ids": [1]}, "text"),
        (GENERATE, {"text": None, "input_embeds": [[0.0] * 5]}, "input_embeds"),
        (GENERATE, {"text": None, "input_embeds": [[1e300] * 128]}, "input_embeds"),
        (GENERATE, {"text": ["a", "b"], "rid": ["a"]}, "rid"),
    ],
)
def test_f4_fields_of_one_route(tiny, route, fields, name):
    assert_refused(tiny.post(route, body_for(route) | fields), name)


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
def test_f4_the_context_is_filled_exactly(tiny, route):
    prompt = [5] * 8190
    (answer,) = ask(tiny, route, prompt, max_tokens=2, ignore_eos=True)
    assert (len(answer.ids), answer.reason) == (2, "length")
    assert len(ask(tiny, route, prompt, ignore_eos=True)[0].ids) == 2  # a default is cut to fit
    reply = tiny.post(route, body_for(route, prompt, max_tokens=3))
    assert_refused(reply, name_on(route, "max_tokens"))


@every_route
def test_f3_f4_extreme_values_have_their_limit_as_meaning(tiny, route):
    def ids(**fields):
        return ask(tiny, route, max_tokens=12, ignore_eos=True, **fields)[0].ids

    others = tiny.send(route, body_for(route, n=4, max_tokens=100, ignore_eos=True))
    assert ids(temperature=1e-30) == ids(top_p=1e-9) == ids(top_p=0) == ids(temperature=0)
    assert ids(top_k=70000, seed=1) == ids(seed=1) != ids(temperature=0)
    assert len(answers_in(route, others.finish())) == 4


@every_route
def test_f5_null_is_absent(tiny, route):
    nulls = dict.fromkeys(["top_p", "stop", "tools", "max_tokens", "n", "logit_bias"])
    plain = ask(tiny, route, temperature=0, regex="[a-z]{5}")
    assert ask(tiny, route, temperature=0, regex="[a-z]{5}", **nulls) == plain


@pytest.mark.parametrize("route", BODY_ROUTES)
def test_f5_malformed_bodies(tiny, route):
    for body in (b"[]", b"7", b'{"prompt": "caf\xe9"}', b'{"prompt": ', b"[" * 100_000):
        assert_refused(tiny.post(route, body), "body")


@every_route
def test_f5_half_a_surrogate_pair(tiny, route):
    field = {COMPLETIONS: "prompt", CHAT: "messages[0].content", GENERATE: "text"}[route]
    assert_refused(tiny.post(route, body_for(route, "cut \ud83c")), field)


@pytest.mark.parametrize(("route", "text", "_"), PROMPT_FIELDS)
def test_a_name_too_long_to_abort_by_is_refused(tiny, route, text, _):
    assert_refused(tiny.post(route, {text: "Hi", "rid": "a" * 1025}), "rid")


def test_brackets_in_text_are_not_depth(tiny):
    assert tiny.complete('\\"' + "[{" * 100 + "\\", max_tokens=1)["finish_reason"]


def test_a_large_body_is_refused_declared_or_not(guarded):
    assert_refused(guarded.post(COMPLETIONS, headers={"Content-Length": "100001"}), "body", 413)
    assert_refused(guarded.post(COMPLETIONS, iter([b" " * 60_000] * 2)), "body", 413)


def test_unknown_routes_and_methods_have_the_error_shape(tiny):
    for reply, status in ((tiny.get("/v2/chat"), 404), (tiny.get(COMPLETIONS), 405)):
        assert reply.status == status and reply.json["error"]["message"]
