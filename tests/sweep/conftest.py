import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from framework.config.library import BUILT_IN
from tests.support.command import no_keys_from_the_shell, partita, write  # noqa: F401
from tests.support.server import ROOT
from tests.sweep import scripted_bench


@pytest.fixture
def sweep(partita, write, tmp_path):  # noqa: F811
    """Gives the finished command, with `trials` in their ranking's order and the seeds `ran`."""
    shutil.copy(scripted_bench.__file__, tmp_path)
    task = (BUILT_IN / "task" / "bench.yaml").read_text()
    write("mine/task/bench.yaml", task.replace("framework.tasks.bench", "scripted_bench"))

    def sweep(*arguments):
        calls = write("calls", "")
        run = partita(*scripted_bench.SWEEP, *arguments)
        assert "Traceback" not in run.stderr, run.stderr
        run.ran = [int(seed) for seed in calls.read_text().split()]
        if files := list(tmp_path.glob("**/results.json")):
            [file] = files
            run.folder, run.rankings = file.parent, json.loads(file.read_text())["rankings"]
            run.trials = run.rankings[0]["trials"]
        return run

    return sweep


@pytest.fixture
def running_sweep(sweep, tmp_path):
    """Starts the command of `sweep`, and kills it when the block ends."""

    @contextmanager
    def running_sweep(*arguments, stderr=None):
        with subprocess.Popen(
            [sys.executable, ROOT / "run.py", *scripted_bench.SWEEP, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            stderr=stderr,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return running_sweep
