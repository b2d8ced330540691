"""The checkpoints and the table that benchmarks/ makes."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support.engine import LocalEngine, plan_for
from tests.support.server import PATIENCE, ROOT

SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 32000}
SMALL |= {"n_routed_experts": 16, "num_experts": 8, "num_local_experts": 4}
SMALL |= {"moe_intermediate_size": 128}
OTHERS = ("lite-int8", "30b-fp8", "14b-fp8", "8b", "0.6b", "27b-fp8", "oss-20b")


@pytest.fixture
def write(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    writer = import_module("write_checkpoint")

    def small(name):
        model = writer.MODELS[name]
        whole = writer.published_config(model)
        sizes = {key: size for key, size in SMALL.items() if key in whole.get("text_config", whole)}
        writer.write_checkpoint(model._replace(changes=model.changes | sizes), tmp_path / name)
        return tmp_path / name

    return small


@pytest.mark.parametrize(
    "name",
    [
        "v3-rank-int8",
        "8b-int4",
        "35b-fp8",
        *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS),
    ],
)
def test_a_checkpoint_loads_in_the_format_of_its_name(write, name):
    plan = plan_for(write(name), "scheduler.max_running=1", "model.max_len=64")
    formats = {"int8": "w8a8_int8", "int4": "w4a16", "fp8": "fp8_block", "20b": "mxfp4"}
    assert plan.quantization.name == formats.get(name.rpartition("-")[2], "none")
    (result,) = LocalEngine(plan).complete([[300, 301, 302]], 2)
    assert result.outputs[-1].finish == "length"


@pytest.mark.slow
def test_the_table_is_made_from_the_repository_alone(write, tmp_path):
    write("0.6b")  # the script would write it at full size
    options = [f"--scratch={tmp_path}", f"--json={tmp_path}/out.json", "--models=0.6b"]
    options += ["--workloads=single", "device=cpu", "cache.pool_tokens=32768"]
    command = [sys.executable, ROOT / "benchmarks" / "serving.py", *options]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stdout + run.stderr
    rate = json.loads((tmp_path / "out.json").read_text())["0.6b"]["single"]["output_tok_s"]
    assert f"0.6b | single {rate:,.1f} ({rate / 601:.2f}, {rate / 2460:.0%})" in run.stdout
