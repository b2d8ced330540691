"""Which replica gets a request."""

import itertools

import pytest

from framework.engine.routing import OVERLOAD_SLACK, Router
from framework.protocol import Submit
from tests.parallel.serving import GREEDY
from tests.support.engine import random_prompts
from tests.support.server import Server, assert_refused

A, B, C = random_prompts(64, 64, 64)


class Desk:
    def __init__(self, policy="prefix_aware", replicas=2, pool_tokens=4096):
        self.router, self._ids = Router(policy, replicas, 16, pool_tokens), itertools.count()

    def open(self, prompt, **fields):
        self.last = next(self._ids)
        return self.router.assign(Submit(id=self.last, prompt=prompt, max_tokens=1, **fields))

    def serve(self, prompt, **fields):
        replica = self.open(prompt, **fields)
        self.router.finish(self.last)
        return replica


def test_round_robin_ignores_load_and_prefixes():
    desk = Desk("round_robin", 3)
    desk.open(A, replica=0)
    assert [desk.serve(A) for _ in range(6)] == [0, 1, 2, 0, 1, 2]


def test_shortest_queue_counts_open_requests():
    desk = Desk("shortest_queue")
    for _ in range(3):
        desk.open(A, replica=0)
    assert [desk.open(A) for _ in range(3)] == [1, 1, 1]
    desk.router.finish(0)
    assert desk.open(A) == 0


def test_the_longest_prefix_wins():
    desk = Desk()
    desk.serve(A, replica=0)
    desk.serve(A + B, replica=1)
    assert [desk.serve(A + B + tail) for tail in random_prompts(20, 20, seed=1)] == [1, 1]


def test_an_overloaded_holder_is_passed_over():
    desk = Desk()
    replicas = [desk.open(A) for _ in range(OVERLOAD_SLACK + 2)]
    assert replicas == [0] * (OVERLOAD_SLACK + 1) + [1]


@pytest.mark.parametrize(
    ("event", "replica"),
    [(None, 0), ("salt", 1), ("adapter", 1), ("flush", 1), ("eviction", 1), ("opening", 1)],
)
def test_a_prefix_attracts_only_while_it_would_be_a_hit(event, replica):
    desk = Desk(pool_tokens=128)
    desk.open(A, replica=0)  # it stays open, so only the prefix can draw a request here
    if event == "flush":
        desk.router.forget_prefixes()
    elif event == "eviction":
        desk.serve(B + C, replica=0)
    fields = {"salt": {"cache_salt": "other"}, "adapter": {"adapter": 1}}.get(event, {})
    assert desk.open(A[:16] + B * 3 if event == "opening" else A, **fields) == replica


@pytest.fixture(scope="module")
def server(v3):
    with Server(f"model.path={v3}", "dp=2", "cache.pool_tokens=1024") as server:
        yield server.ready()


def cached(server, prompt, **fields):
    body = {"input_ids": [*prompt, 5], "sampling_params": GREEDY | {"max_new_tokens": 1}}
    return server.ok("/generate", body | fields)["meta_info"]["cached_tokens"]


def test_a_request_can_pin_a_replica_and_a_flush_reaches_both(server):
    for _ in range(2):
        server.ok("/flush_cache")
        hits = [cached(server, A, data_parallel_rank=replica) for replica in (1, 1, 0, 0)]
        assert hits == [0, 64, 0, 64]


@pytest.mark.parametrize("replica", [0, 1])
def test_a_request_finds_the_replica_with_its_prefix(server, replica):
    server.ok("/flush_cache")
    assert cached(server, B, data_parallel_rank=replica) == 0
    assert [cached(server, B) for _ in range(3)] == [64] * 3


@pytest.mark.parametrize("replica", [-1, 2, "0"])
def test_a_replica_that_does_not_exist_is_refused(server, replica):
    reply = server.post("/v1/completions", {"prompt": "Hi", "data_parallel_rank": replica})
    assert_refused(reply, "data_parallel_rank")


def test_f15_replicas_repeat_each_other_only_with_a_seed(server):
    def texts(**fields):
        fields |= {"temperature": 1, "max_tokens": 24, "ignore_eos": True}
        return {server.complete("Hi", data_parallel_rank=r, **fields)["text"] for r in (0, 1)}

    assert (len(texts()), len(texts(seed=11))) == (2, 1)


def test_experts_are_not_counted_when_ranks_do_not_hold_them_whole(server):
    for reply in (server.get("/expert_counts"), server.post("/rebalance_experts", {})):
        assert reply.status == 400 and "parallel=expert" in reply.json["error"]["message"]
