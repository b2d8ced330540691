"""Frozen ranks, signals and disagreeing nodes. Dead ranks are in test_modes.py."""

import signal

import pytest

from tests.parallel.serving import PROMISED_SECONDS, assert_gone, two_nodes
from tests.support.server import PATIENCE, Server, wait_for

slow = pytest.mark.slow
MODES = ["tp=2", "tp=2 parallel=expert", "tp=2 parallel=dp_attention", "dp=2", "pp=2"]
STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGKILL]


@pytest.fixture
def model(v3):
    return f"model.path={v3}", "cache.pool_tokens=1024"


@pytest.mark.parametrize("mode", MODES)
def test_f20_a_frozen_rank_is_noticed_while_idle(model, mode):
    with Server(*model, *mode.split(), "scheduler.watchdog_seconds=3") as server:
        server.ready().complete("Hi")
        ranks = server.process.children()
        ranks[-1].suspend()
        assert server.process.wait(3 + PROMISED_SECONDS) == 1
        assert "no progress" in server.log
        assert_gone(ranks)


@pytest.mark.parametrize(
    ("mode", "stop", "serving"),
    [
        # Each mode is stopped once while serving; the slow suite has every combination.
        pytest.param(mode, stop, serving, marks=[slow] * (serving and stop != STOPS[index % 3]))
        for index, mode in enumerate(MODES)
        for stop in STOPS
        for serving in (False, True)
    ],
)
def test_f21_no_rank_outlives_the_server(model, mode, stop, serving):
    with Server(*model, *mode.split()) as server:
        ranks = server.process.children()
        assert len(ranks) == 2
        if serving:
            server.ready().complete("Hi")
        else:
            # Once it is tied to its parent, which is before it loads torch.
            wait_for(lambda: ranks[1].num_threads() > 1)
            ranks[1].suspend()  # so that loading cannot end
            assert server.get("/health").status == 503
        server.process.send_signal(stop)
        assert server.process.wait(PROMISED_SECONDS) == (-stop if stop == signal.SIGKILL else 0)
        assert "Traceback" not in server.log
        assert_gone(ranks)


@pytest.mark.parametrize(
    ("victim", "stop", "statuses"),
    [
        (0, signal.SIGTERM, [0, 0]),
        (1, signal.SIGKILL, [1, 1]),
        pytest.param(0, signal.SIGKILL, [1, 1], marks=slow),
        pytest.param(1, signal.SIGSTOP, [1], marks=slow),
    ],
)
def test_f21_the_end_of_one_node_ends_the_other(model, victim, stop, statuses):
    """Under dp, no collective joins the two, so only the nodes' own link can tell."""
    nodes = two_nodes(*model, "dp=2", "scheduler.watchdog_seconds=5")
    with nodes[0], nodes[1]:
        nodes[0].ready().complete("Hi", data_parallel_rank=1)
        everyone = [process for node in nodes for process in node.process.children(recursive=True)]
        nodes[victim].worker.send_signal(stop)
        assert [n.process.wait(5 + PROMISED_SECONDS) for n in nodes[: len(statuses)]] == statuses
        if stop == signal.SIGSTOP:
            nodes[victim].worker.resume()
        assert_gone(everyone)


def test_nodes_that_disagree_name_the_key(model):
    nodes = two_nodes(*model, "tp=2", second=["quant=w8a8_int8"])
    with nodes[0], nodes[1]:
        for node in nodes:
            assert node.process.wait(PATIENCE) == 1
            assert "error: the nodes disagree on quant: it is none" in node.log
