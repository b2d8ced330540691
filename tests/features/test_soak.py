import subprocess
import sys

from tests.support.server import ROOT


def test_a_short_soak_and_an_overload():
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds=15"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.endswith("Every check held.\n"), run.stdout + run.stderr[-5000:]
