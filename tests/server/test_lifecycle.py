"""Starting, stopping and dying."""

import shutil
import signal
import socket
import subprocess
import sys

import pytest

from framework.factory import rank
from framework.measure import launch
from tests.support.server import (
    PATIENCE,
    PROMISED_SECONDS,
    ROOT,
    Server,
    assert_gone,
    assert_refused,
    freeze_while_loading,
    run_command,
    wait_for,
)

ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture
def model(checkpoints):
    return f"model.path={checkpoints('llama')}", "cache.pool_tokens=8192"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_f20_a_dead_or_frozen_rank_ends_the_server(model, fault):
    watchdog = ["scheduler.watchdog_seconds=3"] if fault == signal.SIGSTOP else []
    with Server(*model, *watchdog) as server:
        whole = server.ready().send("/v1/completions", ENDLESS)
        stream = server.send("/v1/completions", ENDLESS | {"stream": True})
        stream.next_event()
        wait_for(lambda: server.metrics()["requests_running"] == 2)
        ranks = server.process.children()
        ranks[0].send_signal(fault)
        assert "the engine failed" in stream.finish().events[-1]["error"]["message"]
        assert whole.finish().status == 503
        with pytest.raises(ConnectionError):
            while server.get("/health").status == 503:
                pass
        assert server.process.wait(PROMISED_SECONDS) == 1
        assert "Traceback" not in server.log
        assert_gone(ranks)


@pytest.mark.parametrize("serving", [False, True])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_f21_no_child_outlives_the_server(model, stop, serving):
    with Server(*model) as server:
        ranks = server.process.children(recursive=True)
        if serving:
            server.ready().complete("Hi")
        else:
            freeze_while_loading(ranks[0])
            statuses = [server.get(route).status for route in ("/live", "/health", "/v1/models")]
            assert statuses == [200, 503, 503]
        server.process.send_signal(stop)
        assert server.process.wait(PROMISED_SECONDS) == (-stop if stop == signal.SIGKILL else 0)
        assert "Traceback" not in server.log
        assert_gone(ranks)
    with Server(*model, f"server.port={server.port}") as again:
        assert again.get("/live").status == 200


def test_f21_a_child_ends_if_its_parent_died_while_it_started(tmp_path):
    gone = subprocess.Popen([sys.executable, "-c", ""])
    gone.wait()
    (sockets := tmp_path / "sockets").mkdir()
    for program in (
        ["-m", rank.__name__, str(gone.pid), sockets],
        ["-c", launch.PROGRAM.format(parent=gone.pid), "task=plan"],
    ):
        child = subprocess.run(
            [sys.executable, *program], cwd=ROOT, capture_output=True, timeout=PATIENCE
        )
        assert (child.returncode, child.stdout, child.stderr) == (1, b"", b"")
    assert not sockets.exists()


def test_f21_a_taken_port_is_one_clear_error(model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = run_command(*model, f"server.port={port}")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"error: port {port} is in use: stop what holds it, or set server.port={port + 1}"
    ]


@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_drains(model, in_time):
    with Server(*model, f"server.drain_seconds={300 if in_time else 0.2}") as server:
        server.ready().ok("/pause_generation")
        stream = server.send("/v1/completions", ENDLESS | {"stream": True, "max_tokens": 20})
        wait_for(lambda: server.metrics()["requests_queued"])
        server.process.terminate()
        if in_time:
            wait_for(lambda: server.get("/health").status == 503)
            assert server.get("/live").status == 200
            assert server.post("/v1/completions", ENDLESS).status == 503
            server.ok("/continue_generation")
            assert stream.finish().events[-1]["choices"][0]["finish_reason"] == "length"
        else:
            assert stream.finish().events[-1]["error"]["type"] == "server_error"
        assert server.process.wait(PROMISED_SECONDS) == 0


def test_the_server_process_never_loads_torch(tiny):
    tiny.complete("Hi", regex="[a-z]")
    (worker,) = tiny.process.children()
    mapped = [{part.path for part in each.memory_maps()} for each in (tiny.process, worker)]
    assert [any("libtorch" in path for path in paths) for paths in mapped] == [False, True]


def test_a_checkpoint_with_no_tokenizer_serves_token_ids(checkpoints, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    folder = shutil.copytree(checkpoints("llama"), tmp_path / "model", ignore=ignore)
    with Server(f"model.path={folder}", "cache.pool_tokens=1024") as server:
        choice = server.ready().complete([5, 6], max_tokens=3, ignore_eos=True, logprobs=0)
        assert choice["text"] == "" and len(choice["token_ids"]) == 3
        assert choice["logprobs"]["tokens"] == [f"token_id:{i}" for i in choice["token_ids"]]
        for field, value in (("prompt", "Hi"), ("stop", "."), ("regex", "a")):
            assert_refused(server.post("/v1/completions", {"prompt": [5], field: value}), field)
        # F19: the pool is smaller than the model's context.
        assert_refused(server.post("/v1/completions", {"prompt": [5] * 1100}), "prompt")


@pytest.mark.parametrize(
    "override",
    [
        "model.tool_parser=xml",
        "model.chat_template=missing.jinja",
        "model.generation_overrides.top_p=7",
        "model.generation_overrides.beams=2",
    ],
)
def test_a_bad_frontend_setting_is_a_refused_config(model, override):
    result = run_command(*model, "server.port=0", override)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert override.partition("=")[0] in result.stderr
