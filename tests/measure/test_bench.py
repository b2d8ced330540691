"""task=bench against a scripted peer on loopback. tests/sweep runs it on our own server."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from framework.config.compose import compose
from framework.errors import ConfigError, PartitaError
from framework.measure.clients import send
from framework.measure.endpoint import Endpoint
from framework.measure.workloads import Workload
from framework.tasks.bench import Benchmark

SMALL = ["workload.requests=6", "workload.clients=2", "workload.prompt_tokens=8"]


class Peer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.keys = [], set()  # a flush is None, and a completion its body
        self.flush_route = "/flush_cache"
        self.answer = lambda body: body["max_tokens"]  # a count of tokens, or an HTTP error

    @property
    def passes(self):
        passes = [[]]
        for call in self.calls:
            passes.append([]) if call is None else passes[-1].append(call)
        return passes


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = self.path == "/v1/models"
        self.reply(200 if found else 404, json.dumps({"data": [{"id": "peer\x1b[2J"}]}))

    def do_POST(self):
        body, peer = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        peer.keys.add(self.headers["Authorization"])
        if not self.path.startswith("/v1/"):
            if found := self.path.partition("?")[0] == peer.flush_route:
                peer.calls.append(None)
            return self.reply(200 if found else 404, "")
        peer.calls.append(body)
        if isinstance(answer := peer.answer(body), tuple):
            return self.reply(answer[0], json.dumps({"error": {"message": answer[1]}}))
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": answer}
        events = [{"choices": [{"text": "x" * 9000}]}, {"choices": [], "usage": usage}]
        self.reply(200, "".join(f"data: {e}\r\n\r\n" for e in (*map(json.dumps, events), "[DONE]")))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def peer():
    with Peer() as peer:
        threading.Thread(target=peer.serve_forever, args=(0.01,)).start()
        yield peer
        peer.shutdown()


def bench(peer, *overrides):
    return Benchmark(compose(["task=bench", f"task.url={peer.url}/v1/", *SMALL, *overrides])).run()


def test_a_peer_is_measured_by_its_own_counts(peer, partita, tmp_path):
    run = partita(
        "task=bench", f"task.url={peer.url}", *SMALL, "tp=2", "server.api_key=s3cret", "output=o"
    )
    saved = (tmp_path / "o").read_text()
    result, (warm_up, timed) = json.loads(saved), peer.passes
    load = result["load"]
    assert (result["format"], result["gpus"], len(warm_up), len(timed)) == (1, 2, 2, 6)
    assert round(load["output_tok_s"] * load["seconds"]) == sum(b["max_tokens"] for b in timed)
    assert peer.keys == {"Bearer s3cret"} and "s3cret" not in saved + run.stdout + run.stderr
    assert "\x1b" not in run.stdout


def test_many_clients_are_all_in_flight_and_send_each_request_once(peer, write, partita):
    write("sitecustomize.py", "import os\nos.cpu_count = lambda: 8")  # so that they span processes
    together = threading.Barrier(130, timeout=120)
    peer.answer = lambda body: (together.wait(), body["max_tokens"])[1]
    sizes = "workload.clients=130", "workload.requests=260", "workload.prompt_tokens=16"
    run = partita("task=bench", f"task.url={peer.url}", *sizes)
    assert "260 in a closed loop" in run.stdout and "failed" not in run.stdout, run.stderr
    assert len({tuple(body["prompt"]) for body in peer.passes[1]}) == len(peer.passes[1]) == 260


def test_arrivals_do_not_wait_for_replies(peer):
    together = threading.Barrier(6, timeout=60)
    peer.answer = lambda body: (None in peer.calls and together.wait(), body["max_tokens"])[1]
    load = bench(peer, "workload.rate=100").load
    assert (load.rate, load.requests, load.failed) == (100, 6, 0)


@pytest.mark.parametrize("route", ["/flush_cache", "/reset_prefix_cache"])
def test_a_search_flushes_the_cache_before_each_rate(peer, route):
    peer.flush_route = route
    result = bench(peer, "task.find_rate=true", "slo.ttft_ms=1e-6", "workload.requests=1")
    assert len(result.search) == 5 and not result.load.meets_slo
    assert [len(each) for each in peer.passes] == [1] * 7  # with warm-up and capacity


def test_without_a_flush_no_prompt_is_sent_twice(peer):
    peer.flush_route = None
    bench(peer), bench(peer)
    first, second = (
        {tuple(body["prompt"]) for body in calls} for calls in (peer.calls[2:8], peer.calls[10:])
    )
    assert not first & second and sorted(map(len, first)) == sorted(map(len, second))


def test_a_line_may_name_one_of_the_configs_adapters(peer, write):
    file = write("p.jsonl", '{"prompt": "a", "model": "sql"}\n{"prompt": "b", "model": "gpt-4"}')
    config = compose(["workload=file", f"workload.path={file}"])
    send(Endpoint(peer.url), "base", Workload(config.workload, 0, None, ["sql"]).requests, 1)
    assert [call["model"] for call in peer.calls] == ["sql", "base"]


def test_a_turn_is_sent_once_the_one_before_has_ended(peer):
    answered, early = set(), []

    def answer(body):
        prompt = tuple(body["prompt"])
        earlier = [other for other in answered if prompt[: len(other)] == other]
        early.append(len(earlier))
        time.sleep(0.02)  # a free client would take the next turn meanwhile
        answered.add(prompt)
        return body["max_tokens"]

    peer.answer = answer
    fields = ("workload.fields.top_k=3", "workload.fields.temperature=0.5")
    assert bench(peer, "workload.turns=3", *fields).load.requests == 18
    assert sorted(early[-18:]) == [0] * 6 + [1] * 6 + [2] * 6
    assert {(body["top_k"], body["temperature"]) for body in peer.passes[-1]} == {(3, 0.5)}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("workload=agent workload.rate=2", "workload.rate cannot be combined with workload.turns"),
        ("workload=agent task.find_rate=true slo.ttft_ms=9", "find_rate=true cannot be combined"),
        ("workload.fields.max_tokens=3", "workload.fields.max_tokens is not a field"),
        ("workload.fields.topk=3", "workload.fields.topk is not a field"),
        ("workload=file workload.path=p workload.prompt_tokens=null workload.turns=2", "a file"),
    ],
)
def test_turns_and_fields_that_cannot_be_honoured_are_refused(peer, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        bench(peer, *overrides.split())


def test_overload_is_counted(peer):
    peer.answer = lambda body: (503, "full") if len(peer.calls) == 4 else body["max_tokens"]
    load = bench(peer, "workload.clients=1").load
    assert (load.failed, load.first_error, load.meets_slo) == (1, "503: full", False)


@pytest.mark.parametrize(
    ("answer", "error", "expected"),
    [
        (0, PartitaError, "with ignore_eos, and got 0"),
        ((401, "s3cret is wrong"), PartitaError, "401: <hidden> is wrong; set PARTITA_API_KEY"),
        ((400, "too long"), ConfigError, "workload=chat: the server answered 400: too long"),
    ],
)
def test_wrong_answers_give_no_figures(peer, answer, error, expected):
    peer.answer = lambda body: answer
    with pytest.raises(error, match=expected):
        bench(peer, "server.api_key=s3cret")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["task.find_rate=true"], "needs a target"),
        (["workload=file"], "needs workload.path"),
        (["workload.path=prompts.jsonl"], "goes with workload=file"),
        (["workload=file", "workload.path=a", "output=a"], "is also an input"),
        (["model.max_len=1024"], "raise model.max_len"),
        (["slo.max_kl=0.1"], "model.weights=random has no accuracy"),
        (["slo.percentile=0.99"], "slo.percentile=0.99: use a number from 1 up to 100"),
        (["task.url=ftp://127.0.0.1"], "task.url: use the form"),
        (["task.url=http://me:s3cret@127.0.0.1"], "^task.url: use the form [^@]*$"),
    ],
)
def test_refusals_come_before_any_server(overrides, expected):
    with pytest.raises(ConfigError, match=expected):
        Benchmark(compose(["task=bench", "device=cpu", "model.weights=random", *overrides]))
