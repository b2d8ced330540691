"""Keys, origins, back-pressure, metrics, and requests that are abandoned."""

import pytest

from framework.server.app import ROUTES
from tests.server.routes import CHAT, COMPLETIONS, GENERATE, body_for
from tests.support.server import wait_for

SHORT = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def control(guarded):
    def post(route):
        guarded.ok(route, {"mode": "in_place"} if "pause" in route else {}, key=guarded.admin_key)

    yield post
    post("/continue_generation")
    guarded.wait_until_idle()


def test_all_but_the_probes_need_the_key(guarded):
    for path, methods, *_ in [*ROUTES, ("/nowhere", ["GET"])]:
        for key in (None, "user-secre", "sécret"):
            status = guarded.post(path, method=methods[0], key=key).status
            assert status == (200 if path in ("/live", "/health") else 401), path


def test_control_routes_need_the_admin_key(guarded):
    for route in (
        "flush_cache",
        "pause_generation",
        "continue_generation",
        "start_profile",
        "stop_profile",
        *("load_lora_adapter", "unload_lora_adapter", "begin_weight_update", "end_weight_update"),
        *(f"update_weights_from_{kind}" for kind in ("disk", "tensor", "distributed")),
        *("init_weights_update_group", "destroy_weights_update_group"),
        *("release_memory_occupation", "resume_memory_occupation"),
    ):
        assert guarded.post(f"/{route}").status == 403
    assert guarded.post("/abort_request", {"abort_all": True}).status == 403
    guarded.ok("/abort_request", {"rid": "mine"})
    guarded.ok("/flush_cache?timeout=60", key=guarded.admin_key)
    guarded.ok(COMPLETIONS, SHORT, key=guarded.admin_key)


def test_keys_stay_out_of_logs_and_info(guarded):
    shown = [guarded.get(route).body.decode() for route in ("/server_info", "/model_info")]
    assert all("model_path" in text for text in shown)
    assert not any("secret" in text for text in (guarded.log, *shown))


def test_web_pages_are_refused_unless_listed(guarded, tiny):
    listed, other = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    reply = guarded.post(COMPLETIONS, SHORT, headers=listed)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, listed["Origin"])
    asking = listed | {"Access-Control-Request-Method": "POST"}
    assert guarded.post(COMPLETIONS, method="OPTIONS", headers=asking, key=None).status == 200
    assert guarded.post(COMPLETIONS, SHORT, headers=other).status == 403
    assert tiny.post(COMPLETIONS, SHORT, headers=listed).status == 403
    assert tiny.get("/flush_cache", headers={"Sec-Fetch-Site": "cross-site"}).status == 403


def test_request_ids(tiny):
    reply = tiny.post(COMPLETIONS, SHORT, headers={"X-Request-Id": "trace-7"})
    assert (reply.headers["x-request-id"], reply.json["id"]) == ("trace-7", "cmpl-trace-7")
    assert len({tiny.get("/live").headers["x-request-id"] for _ in range(3)}) == 3


def test_metrics_and_the_status_line(guarded):
    guarded.wait_until_idle()
    before = guarded.metrics()
    for _ in range(2):
        guarded.complete([9] * 40, max_tokens=5, ignore_eos=True)
    after = guarded.metrics()
    expected = {
        "prompt_tokens_total": 80,
        "cached_prompt_tokens_total": 32,
        "generated_tokens_total": 10,
        "requests_finished_total:length": 2,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2,
        "preemptions_total": 0,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    guarded.wait_for_log(r"running \d+, queued \d+, prompt \d+ tok/s")
    port = int(guarded.wait_for_log(r"Metrics are at http://127.0.0.1:(\d+)")[1])
    assert b"partita_kv_usage_ratio" in guarded.get("/metrics", port=port, key=None).body
    assert guarded.post(COMPLETIONS, SHORT, port=port).status == 404


def test_a_full_queue_turns_callers_away(guarded, control):
    control("/pause_generation")
    waiting = [guarded.send(COMPLETIONS, SHORT) for _ in range(2)]
    wait_for(lambda: guarded.metrics()["requests_queued"] == 2)
    reply = guarded.post(COMPLETIONS, SHORT)
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    control("/continue_generation")
    assert [each.finish().status for each in waiting] == [200, 200]
    guarded.ok(COMPLETIONS, SHORT)


def test_a_lower_priority_number_runs_first(guarded, control):
    control("/pause_generation")
    # One call, since the first two sequences fill this server's queue.
    sampling = [{"max_new_tokens": 8000, "ignore_eos": True, "n": 2}, {"priority": -1}]
    body = {"text": ["a", "b"], "sampling_params": sampling, "stream": True}
    stream = guarded.send(GENERATE, body)
    wait_for(lambda: guarded.metrics()["requests_queued"] == 3)
    control("/continue_generation")
    assert 2 in [stream.next_event()["index"] for _ in range(2)]
    stream.drop()


def assert_freed(server, before, limit):
    wait_for(lambda: server.metrics().get("requests_finished_total:abort", 0) > before[0])
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] - before[1] <= limit


def counts(server):
    metrics = server.metrics()
    return metrics.get("requests_finished_total:abort", 0), metrics["generated_tokens_total"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, GENERATE])
@pytest.mark.parametrize("stream", [True, False])
def test_f18_a_dropped_request_stops(guarded, tiny, route, stream):
    server = tiny if route == CHAT else guarded
    before = counts(server)
    pending = server.send(route, body_for(route, stream=stream, max_tokens=4000, ignore_eos=True))
    for _ in range(3 * stream):
        pending.next_event()
    wait_for(lambda: server.metrics()["kv_pages_held"])
    pending.drop()
    assert_freed(server, before, 3999)


@pytest.mark.parametrize(
    ("route", "body"),
    [(COMPLETIONS, SHORT), ("/v1/embeddings", {"input": "Hi"}), ("/encode", {"text": "Hi"})],
)
def test_f18_dropped_while_queued(guarded, control, route, body):
    before = counts(guarded)
    control("/pause_generation")
    pending = guarded.send(route, body)
    wait_for(lambda: guarded.metrics()["requests_queued"])
    pending.drop()
    assert_freed(guarded, before, 0)


def test_f18_dropped_during_a_chunked_prefill(guarded, control):
    before = counts(guarded)
    pending = guarded.send(COMPLETIONS, SHORT | {"prompt": [11] * 8000, "stream": True})
    wait_for(lambda: guarded.metrics()["kv_pages_held"])
    control("/pause_generation")
    pending.drop()
    assert_freed(guarded, before, 0)
