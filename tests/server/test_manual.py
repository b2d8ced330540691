"""The manual's client code, run as it stands against a real server."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import blocks, shell_lines
from tests.support.server import PATIENCE, ROOT


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(("page", "field"), [("README.md", "choices"), ("docs/api.md", "text")])
def test_the_curl_commands(tiny, page, field):
    (line,) = [line for line in shell_lines(page) if line.startswith("curl ")]
    line = line.replace("localhost:8000", f"--noproxy '*' localhost:{tiny.port}")
    assert field in json.loads(subprocess.check_output(line, shell=True))


def test_the_openai_example(tiny):
    (code,), names = blocks("docs/api.md", "python"), {}
    exec(code.replace(":8000", f":{tiny.port}"), names)
    assert names["chunk"].choices[0].finish_reason in ("stop", "length")


def test_the_python_example(capsys):
    (code,) = blocks("docs/python.md", "python")
    exec(code.replace('"model=qwen3_8b"', '"model=smollm2", "device=cpu"'), names := {})
    assert names["reply"].finish_reason == "stop" and names["result"].token_ids
    assert names["reply"].text in capsys.readouterr().out


def test_the_servers_own_benchmark():
    """It stands in for a rank, so a change to their protocol can break it."""
    command = [sys.executable, ROOT / "benchmarks/server_throughput.py"]
    report = subprocess.check_output([*command, "--streams=4", "--seconds=2"], timeout=PATIENCE)
    assert int(re.search(rb"delivered +([\d,]+)", report)[1].replace(b",", b"")) > 0
