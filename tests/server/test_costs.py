"""No request may hold up the others, slip past a guard, or lose an instruction.

These check outcomes. benchmarks/bystander.py times a stream beside the same inputs.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import bystander
from framework.config.server import Limits
from tests.server.routes import COMPLETIONS, GENERATE, ask, body_for, every_route, name_on
from tests.support.scripted_server import ScriptedServer
from tests.support.server import assert_refused

WHOLE = bystander.completion()


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    limits = Limits(read_seconds=0.2, logit_bias=100, expanded_bytes=100_000, json_items=240)
    with ScriptedServer(tmp_path_factory.mktemp("model"), limits=limits) as server:
        yield server


def test_many_schemas_at_once_are_all_answered(tiny):
    with ThreadPoolExecutor(40) as threads:
        requests = map(bystander.own_schema, range(40))
        assert set(threads.map(lambda data: bystander.status(tiny.port, data), requests)) == {200}


def test_a_slow_grammar_fails_alone(smol):
    beside = smol.send(COMPLETIONS, {"prompt": "Hi", "regex": "[0-9]{12}"})
    slow = {"prompt": "Hi", "grammar": bystander.AMBIGUOUS, "n": 4, "max_tokens": 500}
    reply = smol.post(COMPLETIONS, slow | {"ignore_eos": True})
    assert_refused(reply, "grammar")
    assert beside.finish().json["choices"][0]["text"].isdigit()
    smol.wait_until_idle()


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("logit_bias of 49,152, n=128", b"server.limits.logit_bias"),
        ("Ten million empty prompts", b"server.limits.json_items"),
        ("A prompt of 15 million ids", b"server.limits.json_items"),
        ("24 MB of input_embeds, then NaN", b"numbers must be finite"),
        ("600,000 messages, chat", b"server.limits.json_items"),
        ("600,000 messages, Responses", b"server.limits.json_items"),
        ("600,000 messages, Messages", b"server.limits.json_items"),
        ("Nine million arrays in a past tool call", b"values in their arguments"),
        ("30 MB of text to truncate", b"are tokenised"),
        ("A header of 64 MiB", b"server.limits.header_bytes"),
    ],
)
def test_a_huge_request_is_refused_by_name(tiny, case, cause):
    make, (status,) = bystander.CASES[case]
    reply = tiny.raw_reply(make()[0])
    assert reply.startswith(b"HTTP/1.1 %d" % status) and cause in reply, reply[:500]


def test_huge_headers_are_refused_before_the_key_is_checked(guarded):
    assert guarded.get("/v1/models", headers={"X-Long": "a" * 60_000}).status == 200
    assert guarded.get("/v1/models", headers={"X-Long": "a" * 70_000}, key=None).status == 431
    assert guarded.get("/" + "a" * 70_000, key=None).status == 431


@pytest.mark.parametrize("sent", [WHOLE[:1], WHOLE[:30], WHOLE[:-5]])
def test_a_half_sent_request_times_out(impatient, sent):
    reply = impatient.raw_reply(sent)
    assert reply.startswith(b"HTTP/1.1 408") and b"server.limits.read_seconds" in reply


def test_a_half_sent_request_after_a_whole_one_times_out(impatient):
    replies = impatient.raw_reply(b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n" + WHOLE[:30])
    assert replies.startswith(b"HTTP/1.1 200") and b"HTTP/1.1 408" in replies


@every_route
def test_what_n_multiplies_is_bounded(impatient, route):
    for fields, limit in (
        ({"prompt": "a" * 1000, "n": 50}, "expanded_bytes"),
        ({"stop_token_ids": [5] * 1040, "n": 10}, "logit_bias"),
    ):
        reply = impatient.post(route, body_for(route, **fields))
        assert reply.status == 400 and f"server.limits.{limit}" in reply.json["error"]["message"]


def test_prompt_logprobs_are_bounded(impatient):
    reply = impatient.post(COMPLETIONS, {"prompt": "a" * 1000, "prompt_logprobs": 20})
    assert reply.status == 400 and b"server.limits.expanded_bytes" in reply.body


def test_text_that_looks_like_json_does_not_count_as_items(impatient):
    impatient.say("Yes")
    assert impatient.complete('[{"a", \\' * 200 + "," * 1300)["text"] == "Yes"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000")),
        *((host, 403) for host in ("other.example", "localhost.other.example", "127.0.0.1.x", "[")),
    ],
)
def test_control_routes_answer_only_a_loopback_host(tiny, host, status):
    headers = {"Host": host}
    assert tiny.get("/flush_cache?timeout=60", headers=headers).status == status
    assert tiny.post("/abort_request", {"abort_all": True}, headers=headers).status == status
    assert tiny.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}, headers=headers).status == 200


def test_an_admin_key_works_behind_a_proxy(guarded):
    guarded.ok("/flush_cache?timeout=60", headers={"Host": "other.example"}, key=guarded.admin_key)


def test_a_long_stop_pattern_matches(impatient):
    impatient.say("tide " * 300)
    choice = impatient.complete("Hi", stop_regex="(?s).{1000}", max_tokens=2000)
    assert (choice["text"], choice["finish_reason"]) == ("tide " * 200, "stop")


def test_a_stop_pattern_may_begin_before_min_tokens(impatient):
    impatient.say("ab abcd ef", stride=1)
    choice = impatient.complete("Hi", stop_regex="ab(cd)?", min_tokens=3)
    assert (choice["text"], choice["finish_reason"]) == ("ab ab", "stop")


@pytest.mark.parametrize("route", [COMPLETIONS, GENERATE])
@pytest.mark.parametrize("pattern", ["^a", "a$", "(?m)^a", r"a\z", "b|^a", r"\ba"])
def test_an_anchor_in_a_stop_pattern_is_refused(impatient, route, pattern):
    reply = impatient.post(route, body_for(route, stop_regex=pattern))
    assert_refused(reply, name_on(route, "stop_regex"))


def test_a_caret_that_is_no_anchor_is_matched(impatient):
    impatient.say("a$^ b")
    (answer,) = ask(impatient, COMPLETIONS, stop_regex=r"[^a]\^")
    assert answer.text == "a$^"
