"""A real `python run.py` process, and a plain HTTP client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 180  # seconds; only a hang should reach it
PROMISED_SECONDS = 10  # for a process to end
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes):
    assert processes
    wait_for(lambda: not any(map(is_running, processes)), PROMISED_SECONDS)


def freeze_while_loading(rank):
    """Not sooner: a rank has to run a little to tie itself to its parent, before it loads torch."""
    wait_for(lambda: "libtorch" in Path(f"/proc/{rank.pid}/maps").read_text())
    rank.suspend()


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def run_command(*overrides):
    command = [sys.executable, str(ROOT / "run.py"), "device=cpu", *map(str, overrides)]
    environment = os.environ | ENVIRONMENT
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return strict_json(self.body)

    @property
    def events(self):
        *events, done, rest = self.body.split(b"\n\n")
        assert (self.status, done, rest) == (200, b"data: [DONE]", b""), self.body[-300:]
        return [strict_json(event.removeprefix(b"data: ")) for event in events]

    @property
    def named_events(self):
        """Of Responses and Messages, whose streams have no `[DONE]`."""
        *frames, rest = self.body.split(b"\n\n")
        assert (self.status, rest) == (200, b""), self.body[-300:]
        names, data = zip(*(frame.split(b"\ndata: ") for frame in frames), strict=True)
        events = list(map(strict_json, data))
        assert [f"event: {event['type']}".encode() for event in events] == list(names)
        return events


class Pending:
    """A request that has been sent."""

    def __init__(self, connection):
        self._connection, self._response = connection, None

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    def next_event(self):
        *_, line = iter(lambda: self.response.readline().rstrip(), b"")
        return strict_json(line.removeprefix(b"data: "))

    def finish(self):
        reply = Reply(self.response.status, self.response.headers, self.response.read())
        self.drop()
        return reply

    def drop(self):
        self._connection.close()


class Server:
    def __init__(self, *overrides, key=None, environment=()):
        self.key = key
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [sys.executable, str(ROOT / "run.py"), "device=cpu", "server.port=0", *overrides],
            env=os.environ | ENVIRONMENT | dict(environment),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.port = int(self.wait_for_log(r"Listening on http://[\d.]+:(\d+)")[1])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for_log(self, pattern):
        wait_for(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def ready(self):
        self.wait_for_log("Ready at")
        self.model = self.get("/v1/models").json["data"][0]["id"]
        return self

    @cached_property
    def client(self):
        import openai  # a GPU machine may lack it

        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=self.key or "none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        url = f"http://127.0.0.1:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=self.key or "none", max_retries=0)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def raw_reply(self, data):
        """All that the server sends before it hangs up."""
        with self.connect() as connection:
            connection.sendall(data)
            return connection.makefile("rb").read()

    def send(self, path, body=None, *, method="POST", headers=(), key=..., port=None):
        key = self.key if key is ... else key
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | dict(headers)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=PATIENCE)
        connection.request(method, path, data, headers)
        return Pending(connection)

    def post(self, path, body=None, **options):
        return self.send(path, body, **options).finish()

    def get(self, path, **options):
        return self.post(path, method="GET", **options)

    def ok(self, path, body=None, **options):
        reply = self.post(path, body, **options)
        assert reply.status == 200, reply.body
        return reply.json if reply.headers.get_content_type() == "application/json" else reply

    def complete(self, prompt, **fields):
        return self.ok("/v1/completions", {"prompt": prompt, **fields})["choices"][0]

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return {
            ":".join([sample.name.removeprefix("partita_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_until_idle(self):
        names = ("requests_running", "requests_queued", "kv_pages_held")
        wait_for(lambda: not any(map(self.metrics().get, names)))


def assert_refused(reply, field, status=400):
    assert reply.status == status, reply.body[:500]
    error = reply.json["error"]
    assert field in error["param"] and field in error["message"], error
