"""Frozen ranks, signals and disagreeing nodes. Dead ranks are in test_modes.py."""

import signal
import socket

import pytest

from tests.parallel.serving import assert_f20, two_nodes
from tests.support.server import (
    PATIENCE,
    PROMISED_SECONDS,
    Server,
    assert_gone,
    freeze_while_loading,
    run_command,
)

slow = pytest.mark.slow
MODES = ["tp=2", "tp=2 parallel=expert", "tp=2 parallel=dp_attention", "dp=2", "pp=2"]
STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGKILL]
# One for each kind of step loop that waits for other ranks.
FROZEN_BY_DEFAULT = [("tp=2", False), ("tp=2 parallel=dp_attention", True)]


@pytest.fixture
def model(v3):
    return f"model.path={v3}", "cache.pool_tokens=1024"


@pytest.mark.parametrize(
    ("mode", "streaming"),
    [
        pytest.param(mode, streaming, marks=[slow] * ((mode, streaming) not in FROZEN_BY_DEFAULT))
        for mode in MODES
        for streaming in (False, True)
    ],
)
def test_f20_a_frozen_rank_is_noticed(model, mode, streaming):
    with Server(*model, *mode.split(), "scheduler.watchdog_seconds=3") as server:
        server.ready().complete("Hi")  # so under dp, it is now the second replica's turn
        ranks = server.process.children()
        if streaming:
            assert_f20(server, ranks[-1], signal.SIGSTOP, ranks)
        else:
            ranks[-1].suspend()
            assert server.process.wait(3 + PROMISED_SECONDS) == 1
            assert_gone(ranks)
        assert "no progress" in server.log


@pytest.mark.parametrize(
    ("mode", "stop", "serving"),
    [
        # Each mode is stopped once while loading and once while serving; `slow` has the rest.
        pytest.param(mode, stop, serving, marks=[slow] * (stop != STOPS[(index + serving) % 3]))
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
            freeze_while_loading(ranks[1])
            assert server.get("/health").status == 503
        server.process.send_signal(stop)
        assert server.process.wait(PROMISED_SECONDS) == (-stop if stop == signal.SIGKILL else 0)
        assert "Traceback" not in server.log
        assert_gone(ranks)
    if serving:
        with Server(*model, *mode.split(), f"server.port={server.port}") as again:
            assert again.get("/live").status == 200


def test_f21_a_taken_port_starts_no_rank(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_command(*model, "tp=2", "pp=2", f"server.port={port}")
    # Ranks write to the same pipe, and `run_command` has seen it close.
    assert result.returncode == 1 and str(port) in result.stderr
    assert "Traceback" not in result.stderr and "Rank" not in result.stderr


@pytest.mark.parametrize(
    ("victim", "stop", "statuses"),
    [
        (0, signal.SIGTERM, [0, 0]),
        pytest.param(1, signal.SIGKILL, [1, 1], marks=slow),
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
