import json
import os
import re
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from framework.arithmetic import cdiv
from framework.control import FlushCache, Pause, Resume
from framework.engine import mask_threads
from framework.engine.grammar import COMPILE_THREADS, GrammarCompiler, _compile
from framework.engine.matcher import Matcher, Vocabulary
from framework.protocol import Abort, Grammar
from tests.scheduler.paged_model import Rig

TOKENS = 49152
PADDED = TOKENS + 77  # a model's vocabulary is often larger than its tokenizer's
EOS = 2


@pytest.fixture(scope="module")
def tokenizer_file():
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@pytest.fixture(scope="module")
def tokenizer(tokenizer_file):
    return Tokenizer.from_file(str(tokenizer_file))


@pytest.fixture(scope="module")
def compiler(tokenizer_file):
    return GrammarCompiler(lambda: (tokenizer_file, PADDED))


@pytest.fixture(scope="module")
def vocabulary(tokenizer_file):
    return Vocabulary(tokenizer_file, PADDED)


def regex(text):
    return Grammar("regex", text)


def follow(grammar, vocabulary, stop_tokens=()):
    return Matcher(_compile(grammar, vocabulary), vocabulary, stop_tokens)


def allowed(matcher):
    return {at for at in range(8 * len(matcher.mask)) if matcher.mask[at >> 3] >> (at & 7) & 1}


def compiled(rig, compiler):
    """Let the grammars compile with the engine paused, so that all requests start together."""
    rig.control(Pause())
    while compiler.busy:
        time.sleep(0.002)
        rig.turn()
    rig.control(Resume())


def serve(rig, compiler):
    compiled(rig, compiler)
    rig.run()
    return [rig.replies[request] for request in rig.requests]


def test_f23_every_choice_follows_the_grammar_beside_a_free_request(compiler, tokenizer):
    rig = Rig(grammars=compiler)
    for number in range(12):
        rig.submit([number], 9, grammar=regex("yes|no"), stop_token_ids=(EOS,))
    free = rig.submit([1], 9)
    *replies, _ = serve(rig, compiler)
    assert {(tokenizer.decode(r.tokens), r.finish) for r in replies} == {
        ("yes", "stop"),
        ("no", "stop"),
    }
    rig.requests = {free: rig.requests[free]}
    rig.check_replies()


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (regex("[0-9"), "unclosed character class"),
        (Grammar("json_schema", '{"type": "colour"}'), "colour"),
        (Grammar("json_schema", "{"), "EOF"),
        (Grammar("json_schema", '{"type": "integer", "minimum": 5, "maximum": 1}'), "minimum"),
        (Grammar("lark", "start: missing"), "missing"),
    ],
)
def test_f23_a_bad_grammar_fails_its_request_before_it_runs(compiler, grammar, cause):
    rig = Rig(grammars=compiler)
    rig.submit([1], 9, grammar=grammar)
    (reply,) = serve(rig, compiler)
    assert reply.finish == "error" and cause in reply.error
    assert not rig.model.steps


def test_f23_a_slow_compilation_stalls_no_one_and_can_be_aborted_or_time_out(monkeypatch):
    release = threading.Event()
    rig = Rig(grammars=GrammarCompiler(release.wait, limit_seconds=3600))
    try:
        slow, aborted = (rig.submit([1], 9, grammar=regex("a")) for _ in range(2))
        free = rig.submit([1], 9)
        rig.commands.append(Abort([aborted]))
        rig.turn(12)
        assert (rig.replies[free].finish, rig.replies[aborted].finish) == ("length", "abort")
        assert slow not in rig.replies and rig.control(FlushCache()) is not None

        later = time.monotonic() + 3600
        monkeypatch.setattr(time, "monotonic", lambda: later)
        rig.turn()
        assert "not compiled in 3600 s" in rig.replies[slow].error and rig.engine.idle
    finally:
        release.set()


def test_a_checkpoint_without_a_tokenizer_refuses_grammars(tmp_path):
    compiler = GrammarCompiler(lambda: (tmp_path / "tokenizer.json", TOKENS))
    rig = Rig(grammars=compiler)
    rig.submit([1], 9, grammar=regex("a"))
    assert "has no tokenizer.json" in serve(rig, compiler)[0].error


@pytest.mark.parametrize(
    ("pattern", "fields", "length", "finish"),
    [
        ("[0-9]{3}", {"max_tokens": 9}, 3, "stop"),
        ("[0-9]{3}", {"max_tokens": 3}, 3, "stop"),
        ("[0-9]{3}", {"max_tokens": 2}, 2, "length"),
        ("[0-9]{3}", {"max_tokens": 9, "min_tokens": 7, "stop_token_ids": (EOS,)}, 3, "stop"),
        ("[0-9]+", {"max_tokens": 9}, 9, "length"),
        ("", {"max_tokens": 9}, 0, "stop"),
    ],
)
def test_a_complete_grammar_stops_the_request(compiler, pattern, fields, length, finish):
    rig = Rig(grammars=compiler)
    rig.submit([1], grammar=regex(pattern), **fields)
    (reply,) = serve(rig, compiler)
    assert (len(reply.tokens), reply.finish) == (length, finish)


def test_masks_are_made_between_the_forward_pass_and_the_sampler(compiler):
    rig = Rig(grammars=compiler)
    rig.submit([1], 2, grammar=regex("[0-9]+"))
    serve(rig, compiler)
    assert rig.model.calls == ["forward", "sample", "forward", "wait", "sample", "wait"]


def test_a_replys_first_mask_waits_for_no_step(compiler):
    rig = Rig(grammars=compiler)
    rig.submit([1], 50)
    rig.submit([1], 1, grammar=regex("[0-9]+"))
    rig.turn()
    while compiler.busy:
        time.sleep(0.002)
        rig.model.calls.clear()
        rig.engine._receive()
    rig.turn()
    assert rig.model.calls[-3:] == ["forward", "sample", "wait"]
    rig.run()


def test_masks_made_by_several_threads_give_the_same_replies(compiler, monkeypatch):
    def replies():
        rig = Rig(grammars=compiler)
        for first in range(5):
            rig.submit([first], 12, grammar=regex("( [a-m]{1,4})+"), stop_token_ids=(EOS,))
        return serve(rig, compiler)

    monkeypatch.setattr(mask_threads, "LEAST_TOTAL_SECONDS", 1e9)
    expected, follow_all, threads = replies(), mask_threads._follow, set()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr(mask_threads, "LEAST_SECONDS", 0)
    monkeypatch.setattr(mask_threads, "LEAST_TOTAL_SECONDS", 0)
    monkeypatch.setattr(
        mask_threads,
        "_follow",
        lambda paths: threads.add(threading.get_ident()) or follow_all(paths),
    )
    assert replies() == expected and len(threads) > 1


def test_looking_ahead_leaves_a_grammar_where_it_is(vocabulary, tokenizer):
    one, two, letter = map(tokenizer.token_to_id, "12a")
    matcher, plain = (follow(regex("1[a-z]2|123?4"), vocabulary, (EOS,)) for _ in range(2))
    assert len(matcher.masks_along([one, one, two])) == 2  # the second 1 is ruled out
    masks = matcher.masks_along([one, letter, two, two])
    assert len(masks) == 4 and not matcher.complete
    for token, mask in zip((one, two), masks, strict=False):  # then it leaves that path
        assert matcher.mask == plain.mask == mask
        matcher.advance(token)
        plain.advance(token)
    assert matcher.mask == plain.mask != masks[2] and not (matcher.error or matcher.complete)


def test_grammars_survive_preemption_and_chunking(compiler, tokenizer):
    pattern = "([0-9]{2}é){5}龘"
    replies = []
    for pages, budget in (64, 32), (10, 4):
        rig = Rig(pages=pages, rows=4, budget=budget, grammars=compiler)
        for number in range(4):
            rig.submit([number] * 5, 30, grammar=regex(pattern))
        replies.append(serve(rig, compiler))
    assert rig.stats.preemptions > 0 and replies[0] == replies[1]
    assert all(re.fullmatch(pattern, tokenizer.decode(reply.tokens)) for reply in replies[1])


def test_json_schemas_and_lark(compiler, tokenizer):
    fields = {"age": {"type": "integer", "minimum": 1, "maximum": 99}, "pet": {"enum": ["cat", 3]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    rig = Rig(pages=256, grammars=compiler)
    rig.submit([1], 400, grammar=Grammar("json_schema", json.dumps(schema | {"type": "object"})))
    rig.submit([1], 40, grammar=Grammar("lark", 'start: N "+" N\nN: /[1-4]/'))
    record, total = (tokenizer.decode(reply.tokens) for reply in serve(rig, compiler))
    assert 1 <= json.loads(record)["age"] <= 99 and json.loads(record)["pet"] in ("cat", 3)
    assert re.fullmatch(r"[1-4]\+[1-4]", total)


def test_white_space_in_json_is_bounded(vocabulary, tokenizer):
    matcher = follow(Grammar("json_schema", '{"type": "object"}'), vocabulary)
    (brace,), (space,) = tokenizer.encode("{").ids, tokenizer.encode(" ").ids
    for token in [brace] + [space] * 40:
        matcher.advance(token)
    assert matcher.error is None and space not in allowed(matcher)


def test_stop_tokens_are_allowed_exactly_when_the_grammar_accepts(vocabulary, tokenizer):
    digits = [tokenizer.token_to_id(str(digit)) for digit in range(10)]
    matcher = follow(regex("[0-9]{2,5}"), vocabulary, (EOS, digits[0]))
    for _ in range(2):
        assert allowed(matcher) == set(digits[1:])
        matcher.advance(digits[7])
    assert allowed(matcher) == {EOS, *digits}


def test_a_grammar_that_needs_a_stop_token_fails(vocabulary, tokenizer):
    matcher = follow(regex("7"), vocabulary, (tokenizer.token_to_id("7"),))
    assert "only with a stop token" in matcher.error


def test_a_token_outside_the_grammar_is_an_error(vocabulary, tokenizer):
    matcher = follow(regex("[0-9]*"), vocabulary)
    matcher.advance(tokenizer.token_to_id("a"))
    assert matcher.error and not matcher.complete


@pytest.mark.parametrize("size", [1001, TOKENS, PADDED])
def test_masks_cover_the_models_vocabulary_and_allow_only_text(tokenizer_file, size):
    matcher = follow(regex("(?s).*"), Vocabulary(tokenizer_file, size))
    tokens = allowed(matcher)
    assert len(matcher.mask) == 4 * cdiv(size, 32)
    assert max(tokens) == min(size, TOKENS) - 1 and EOS not in tokens


def test_waiting_for_a_thread_is_no_failure_and_a_cached_grammar_never_waits(
    tokenizer_file, monkeypatch
):
    compiler, release = GrammarCompiler(lambda: (tokenizer_file, TOKENS), 3600), threading.Event()
    rig, entered = Rig(grammars=compiler), threading.Semaphore(0)
    rig.submit([1], 9, grammar=regex("cached"))
    serve(rig, compiler)

    def held(*arguments):
        entered.release()
        assert release.wait(60)
        return _compile(*arguments)

    monkeypatch.setattr("framework.engine.grammar._compile", held)
    slow = [rig.submit([1], 9, grammar=regex(str(number))) for number in range(COMPILE_THREADS)]
    waiting = rig.submit([1], 9, grammar=regex("new"))
    rig.turn()
    assert all(entered.acquire(timeout=60) for _ in slow)
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
    cached = rig.submit([1], 9, grammar=regex("cached"))  # only now, or the leap could time it out
    while not (cached in rig.replies and rig.replies[cached].finish):
        rig.turn()
    release.set()
    assert [reply.finish for reply in serve(rig, compiler)[1:]] == [
        *["error"] * len(slow),
        *("stop", "stop"),
    ]
    assert rig.replies[waiting].tokens
