"""Logs, histograms and traces of one real server, with a collector of the test's own."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from framework.config.server import ServerConfig
from framework.errors import ConfigError
from tests.support.manual import PAGES
from tests.support.server import PROMISED_SECONDS, Server, wait_for

KEY, PRIVATE = "key-of-the-test", "a private prompt"
TURNS = [{"role": "user", "content": PRIVATE}]
BODIES = {
    "/v1/completions": {"prompt": PRIVATE, "max_tokens": 3},
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 3, "stream": True},
    "/v1/responses": {"input": PRIVATE, "max_output_tokens": 3},
    "/v1/messages": {"messages": TURNS, "max_tokens": 3},
}
SHORT = BODIES["/v1/completions"]


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            data = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        spans = collector.spans = []
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(checkpoints, collector):
    with Server(
        *(
            f"model.path={checkpoints('llama')}",
            "model.served_name=small",
            "cache.pool_tokens=4096",
        ),
        *("server.log_format=json", "server.access_log=all", "server.metrics_model_label=true"),
        *(
            f"server.otlp_endpoint=http://127.0.0.1:{collector.server_port}",
            "server.drain_seconds=99",
        ),
        key=KEY,
        environment={
            "PARTITA_API_KEY": f"{KEY}\n",  # as a Secret made from a file has it
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            "no_proxy": "127.0.0.1",
        },
    ) as server:
        yield server.ready()


def lines(server):
    return [json.loads(line) for line in server.log.rpartition("\n")[0].splitlines()]


def logged(server, reply):
    name = reply.headers["x-request-id"]
    (line,) = wait_for(lambda: [each for each in lines(server) if each.get("request_id") == name])
    return line


def under(number, sampled=True):
    return {"traceparent": f"00-{number:032x}-{number:016x}-0{sampled:d}"}


def trace(collector, number):
    return [span for span in collector.spans if int.from_bytes(span.trace_id) == number]


@pytest.mark.parametrize(("number", "route"), list(enumerate(BODIES, 1)))
def test_a_trace_has_each_phase_under_the_callers_parent(server, collector, number, route):
    server.ok(route, BODIES[route] | {"ignore_eos": True}, headers=under(number))
    wait_for(lambda: len(trace(collector, number)) == 4)
    *phases, request = trace(collector, number)
    assert (request.name, int.from_bytes(request.parent_span_id)) == (f"POST {route}", number)
    assert [(span.name, span.parent_span_id) for span in phases] == [
        (name, request.span_id) for name in ("queue", "prefill", "decode")
    ]
    times = [t for span in phases for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    counts = {each.key: each.value.int_value for each in request.attributes}
    assert counts["gen_ai.usage.output_tokens"] == 3


def test_an_unsampled_parent_is_honoured_and_a_broken_one_ignored(server, collector):
    server.ok("/v1/completions", SHORT, headers=under(10, sampled=False))
    server.ok("/v1/completions", SHORT, headers={"traceparent": "00-é"})
    server.post("/v1/completions", {"top_p": 7}, headers=under(11))
    (refused,) = wait_for(lambda: trace(collector, 11))
    assert 400 in [each.value.int_value for each in refused.attributes]
    assert not trace(collector, 10)


def test_the_access_log_has_a_line_for_each_answer_and_refusal(server):
    reply = server.post("/v1/completions", SHORT)
    line, usage = logged(server, reply), reply.json["usage"]
    assert (line["method"], line["route"], line["status"]) == ("POST", "/v1/completions", 200)
    assert line["prompt_tokens"] + line["output_tokens"] == usage["total_tokens"]
    line = logged(server, server.post("/v1/completions", SHORT | {"n": 999}))
    assert (line["status"], line["field"], line["limit"]) == (400, "n", "server.limits.n")


@pytest.mark.parametrize(
    ("route", "field"),
    [("/unload_lora_adapter", "lora_name"), ("/update_weights_from_disk", "model_path")],
)
def test_a_control_routes_refusal_is_logged_with_its_field(server, route, field):
    reply = server.post(route, {})
    assert reply.json["success"] is False and logged(server, reply)["field"] == field


def test_no_prompt_or_key_reaches_a_log_or_a_trace(server, collector):
    for reply in (
        server.post("/v1/completions", SHORT | {"model": PRIVATE}),
        server.post("/v1/completions", SHORT | {PRIVATE: 1}),
        server.post("/v1/completions", SHORT | {"regex": f"({PRIVATE}"}),
        server.post("/v1/completions", SHORT, key=f"{KEY}-not"),
        server.get(f"/private?key={KEY}"),
        server.get("/v1/responses/private", headers=under(12)),
    ):
        assert logged(server, reply)["status"] == reply.status >= 400
    wait_for(lambda: trace(collector, 12))
    for text in (server.log, str(collector.spans)):
        assert "private" not in text and KEY not in text


def test_by_default_only_refusals_are_logged(tiny):
    tiny.ok("/v1/completions", SHORT, headers={"X-Request-Id": "answered"})
    tiny.post("/v1/completions", {}, headers={"X-Request-Id": "refused"})
    tiny.wait_for_log(r"route=/v1/completions status=400 .*request_id=refused")
    assert "answered" not in tiny.log


def test_ranks_log_json_too(server):
    assert len({line["pid"] for line in lines(server)}) == 2


def test_histograms_count_each_sequence_and_token(tiny):
    tiny.wait_until_idle()
    before = tiny.metrics()
    tiny.ok("/v1/completions", {"prompt": [9] * 150, "max_tokens": 7, "n": 2, "ignore_eos": True})
    grown = {name: value - before.get(name, 0) for name, value in tiny.metrics().items()}
    phases = [f"request_{name}_time_seconds" for name in ("queue", "prefill", "decode")]
    expected = {f"{name}_count": 2 for name in phases} | {
        "inter_token_latency_seconds_count": 12,
        "request_prompt_tokens_sum": 300,
        "request_prompt_tokens_bucket:100.0": 0,
        "request_prompt_tokens_bucket:200.0": 2,
        "request_generated_tokens_sum": 14,
    }
    assert {name: grown[name] for name in expected} == expected
    assert grown["inter_token_latency_seconds_sum"] == pytest.approx(grown[f"{phases[2]}_sum"])
    assert sum(grown[f"{name}_sum"] for name in phases) <= grown["request_duration_seconds_sum"]


def test_the_model_label_is_on_every_series_only_on_request(server, tiny):
    def names(each):
        families = text_string_to_metric_families(each.get("/metrics").body.decode())
        return {s.name: s.labels.get("model_name") for family in families for s in family.samples}

    assert set(names(server).values()) == {"small"}
    assert {name: model for name, model in names(tiny).items() if model} == {
        "partita_model_info": tiny.model
    }


def test_the_manual_names_every_metric(tiny):
    (page,) = [page.read_text() for page in PAGES if page.name == "operations.md"]
    kinds = [line.split() for line in tiny.get("/metrics").body.decode().splitlines()]
    names = [words[2] for words in kinds if words[1] == "TYPE" and "_created" not in words[2]]
    assert names and not [n for n in names if f"`{n.removeprefix('partita_')}" not in page]


@pytest.mark.parametrize(
    "setting", [{"api_key": " \n"}, {"admin_key": "a\nb"}, {"otlp_endpoint": "localhost:4318"}]
)
def test_a_setting_that_could_never_work_stops_start_up(setting):
    with pytest.raises(ConfigError, match=f"server.{next(iter(setting))}"):
        ServerConfig(**setting)


def test_half_sent_requests_do_not_hold_up_a_drain(server):
    """It ends the server, so it comes last."""
    head = (
        f"POST /generate HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
        "expect: 100-continue\r\ncontent-length: 9\r\n\r\n"
    )
    with server.connect() as in_head, server.connect() as in_body:
        in_head.sendall(head[:20].encode())
        in_body.sendall(head.encode())
        assert in_body.recv(100).startswith(b"HTTP/1.1 100")  # the route now waits for the body
        in_body.sendall(b"{")
        server.ok("/v1/completions", SHORT)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PROMISED_SECONDS) == 0
    assert not [line for line in lines(server) if line["level"] == "error"]
