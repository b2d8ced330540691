"""Every way of spreading a model gives the one-rank answers, pauses whole, and dies whole."""

import signal

import pytest

from tests.parallel.serving import (
    TIGHT,
    assert_f20,
    assert_same,
    everything,
    generate,
    lone_grammar_and_abort,
    two_nodes,
)
from tests.support.engine import random_prompts
from tests.support.server import PROMISED_SECONDS, Server, wait_for

slow = pytest.mark.slow
GRANITE = "model=granite_moe", "cache.pool_tokens=2048", "dtype=float32"
MODES = [
    "tp=2",
    "tp=2 parallel=expert parallel.dispatcher=standard",
    "tp=2 parallel=expert parallel.dispatcher=all_to_all",
    "tp=2 parallel=expert parallel.dispatcher=low_latency",
    "tp=2 parallel=dp_attention",
    "dp=2",
    "pp=2",
    "tp=2 pp=2",
    pytest.param("tp=3 parallel=dp_attention parallel.dispatcher=standard", marks=slow),
    pytest.param("pp=3", marks=slow),
]


@pytest.fixture(scope="module")
def expected(v3):
    with Server(f"model.path={v3}", *TIGHT) as server:
        results = everything(server.ready())
        assert server.metrics()["preemptions_total"] > 0
        return results


def assert_pause_holds_every_rank(server):
    prompts = random_prompts(5, 6)
    body = {"prompt": prompts, "max_tokens": 300, "temperature": 0, "ignore_eos": True}
    running = server.send("/v1/completions", body | {"stream": True})
    running.next_event()
    server.ok("/pause_generation", {"mode": "in_place"})
    steps = server.metrics()["steps_total"]
    waiting = server.send("/v1/completions", body | {"max_tokens": 3})
    wait_for(lambda: server.metrics()["requests_queued"] >= 2)
    assert server.get("/health").status == 200 and server.metrics()["steps_total"] == steps
    server.ok("/continue_generation")
    assert waiting.finish().json["usage"]["completion_tokens"] == 6
    running.drop()
    server.wait_until_idle()


@pytest.mark.parametrize("mode", MODES)
def test_f22_same_as_one_rank_and_f20_a_dead_rank_ends_all(v3, expected, mode):
    with Server(f"model.path={v3}", *TIGHT, *mode.split()) as server:
        assert_same(everything(server.ready()), expected)
        assert_pause_holds_every_rank(server)
        server.ok("/flush_cache")
        assert server.metrics()["kv_pages_cached"] == 0
        ranks = server.process.children()
        assert_f20(server, ranks[-1], signal.SIGKILL, ranks)
        assert f"rank {len(ranks) - 1} was killed" in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    "mode",
    [
        "tp=2 parallel=dp_attention",
        pytest.param("dp=2", marks=slow),
        pytest.param("tp=2 pp=2", marks=slow),
    ],
)
def test_two_torchrun_agents(v3, expected, mode):
    first, second = two_nodes(f"model.path={v3}", *TIGHT, *mode.split())
    with first, second:
        assert_same(everything(first.ready()), expected)
        assert_pause_holds_every_rank(first)
        everyone = [p for node in (first, second) for p in node.process.children(recursive=True)]
        assert_f20(first, second.worker.children()[-1], signal.SIGKILL, everyone)
        assert second.process.wait(PROMISED_SECONDS) == 1


@slow
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", "tp=4"),  # biases, and fewer KV heads than ranks
        ("gemma2", "tp=2 pp=2"),  # a tied head, and a norm between the sum and the residual
        ("qwen2_moe", "tp=2 dp=2 parallel=expert"),  # a gated shared expert
    ],
)
def test_other_families(checkpoints, family, mode):
    results = []
    for overrides in ([], mode.split()):
        with Server(f"model.path={checkpoints(family)}", *TIGHT, *overrides) as server:
            results.append(everything(server.ready(), has_experts="moe" in family))
    assert_same(*results)


@pytest.fixture(scope="module")
def granite_alone():
    with Server(*GRANITE) as server:
        return granite_answers(server.ready())


def granite_answers(server):
    prompt = server.ok("/tokenize", {"prompt": "The capital of France is"})["tokens"]
    return generate(server, [prompt], 8) + lone_grammar_and_abort(server, vocabulary=40000)


@slow
@pytest.mark.parametrize(
    "mode", ["tp=2", "tp=2 parallel=dp_attention", "tp=2 dp=2 parallel=expert", "pp=2"]
)
def test_f22_trained_granite(granite_alone, mode):
    with Server(*GRANITE, *mode.split()) as server:
        assert_same(granite_answers(server.ready()), granite_alone)
