"""Downloads by the real client, from a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "a" * 40
INDEX = "model.safetensors.index.json"
BASE = {"config.json": "{}", "tokenizer.json": "{}", "modeling.py": "", "pytorch_model.bin": "x"}
SHARDS = {"weight_map": {"x": "a.safetensors"}}
REPOSITORIES = {
    "sharded": BASE | {INDEX: json.dumps(SHARDS), "a.safetensors": "a", "extra.safetensors": "b"},
    "huge": BASE | {INDEX: json.dumps(SHARDS | {"metadata": {"total_size": 10**18}})},
    "pickled": BASE,
    "gated": BASE,
}
FETCH = """
import sys
from framework.checkpoint import fetch_weights
from framework.errors import PartitaError
for name in sys.argv[1:]:
    try:
        print(*(shard.name for shard in fetch_weights(f"owner/{name}")))
    except PartitaError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, action = re.search(r"/owner/(\w+)/?(\w*)", self.path).groups()
        if (files := REPOSITORIES.get(name)) is None:
            self.reply(404, "{}", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            listed = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": oid(f)} for f in files
            ]
            self.reply(200, json.dumps(listed))
        elif action != "resolve":
            self.reply(200, json.dumps({"id": f"owner/{name}", "sha": COMMIT}))
        elif name == "gated":
            self.reply(401, "{}", {"X-Error-Code": "GatedRepo"})
        else:
            file = self.path.rpartition("/")[2]
            self.reply(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": oid(file)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


def oid(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path):
    def fetch(*names, offline="0"):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": offline,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command, root = [sys.executable, "-c", FETCH, *names], Path(__file__).parents[2]
        return subprocess.check_output(command, env=environment, cwd=root, text=True).splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.fetch = [], fetch
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path):
    assert hub.fetch("sharded") == ["a.safetensors"]
    fetched = {file.name for file in tmp_path.glob("hub/*/snapshots/*/*")}
    assert fetched == {"config.json", "tokenizer.json", INDEX, "a.safetensors"}
    hub.requests.clear()
    assert hub.fetch("sharded") == ["a.safetensors"]
    assert hub.requests == []


def test_each_failure_is_one_sentence(hub):
    unknown, gated, pickled, huge = hub.fetch("unknown", "gated", "pickled", "huge")
    assert "the hub does not offer it" in unknown
    assert "is gated" in gated and "HF_TOKEN" in gated
    assert "convert them to safetensors" in pickled
    assert "more on disk" in huge
    [offline] = hub.fetch("sharded", offline="1")
    assert "the hub cannot be reached" in offline
