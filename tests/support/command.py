"""Fixtures that run the command in a folder of its own. A conftest.py imports them."""

import os
import subprocess
import sys

import pytest

from tests.support.server import ROOT


@pytest.fixture(autouse=True)
def no_keys_from_the_shell(monkeypatch):
    monkeypatch.delenv("PARTITA_API_KEY", raising=False)
    monkeypatch.delenv("PARTITA_ADMIN_KEY", raising=False)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    return write


@pytest.fixture
def partita(tmp_path):
    """Runs the command in `tmp_path`, from which it can also import."""

    def partita(*arguments):
        environment = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        return subprocess.run(
            [sys.executable, ROOT / "run.py", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return partita
