"""Spreads that cannot work are refused before loading, with the sizes that would."""

import re
import shutil

import pytest
from msgspec.structs import replace

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner import hardware
from framework.planner.launch import check_same
from framework.planner.plan import Launch
from framework.planner.planning import check, make_plan
from tests.support.engine import plan_for
from tests.support.server import run_command

GRANITE = "model=granite_moe hardware=h100"


def planned(overrides, **options):
    return check(compose(overrides.split()), **options).plan


def refusal(overrides, **options):
    with pytest.raises(ConfigError) as caught:
        planned(overrides, **options)
    return caught.value


@pytest.fixture
def two_gpus(monkeypatch):
    gpu = compose(["hardware=h100"]).hardware.gpu
    memory = 79 * hardware.GIB
    found = hardware.Hardware(reason="", memory_bytes=memory, gpu=gpu, gpu_count=2)
    monkeypatch.setattr(hardware, "_detect", lambda config: found)


@pytest.mark.parametrize(
    "mode",
    ["tp=4", "tp=4 parallel=expert", "tp=4 parallel=dp_attention", "dp=4", "pp=4", "tp=2 pp=2"],
)
def test_too_few_gpus(two_gpus, mode):
    overrides = f"model=granite_moe {mode}"
    message = str(refusal(overrides))
    assert "needs 4 GPUs, and 2 can be seen; keep dp * pp * tp at 2 or less" in message
    assert planned(f"{overrides} parallel.share_device=true").parallel.ranks == 4
    assert planned(overrides, nodes=2).parallel.ranks == 4


@pytest.mark.parametrize(
    ("overrides", "cause", "sizes"),
    [
        ("hardware=h100 tp=2", "the 9 heads", "1, 3"),
        (f"{GRANITE} tp=3 parallel=tensor", "the 16 heads", "1, 2, 4, 8, 16"),
        (f"{GRANITE} tp=3 parallel=expert", "the 16 heads", "1, 2, 4, 8, 16"),
        (f"{GRANITE} tp=8 quant=fp8_block parallel=tensor", "128-wide blocks", "1, 2, 4"),
    ],
)
def test_f27_a_size_that_does_not_divide(overrides, cause, sizes):
    message = str(refusal(overrides))
    assert cause in message and re.search(rf"tp can be {sizes}(\.|$)", message), message
    for tp in sizes.split(", "):
        assert planned(f"{overrides} tp={tp}").parallel.tp == int(tp)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{GRANITE} tp=33 parallel=dp_attention", "tp can be 1 to 32"),
        (f"{GRANITE} pp=25", "pp can be 1 to 24"),
        (f"{GRANITE} tp=2 pp=2 parallel=dp_attention", "use pp=1"),
        ("tp=3 parallel=expert", "needs a model with experts; use parallel=tensor"),
        ("tp=3 parallel=dp_attention", "use dp=3 tp=1"),
        (f"{GRANITE} tp=2 parallel=tensor parallel.dispatcher=standard", "use parallel=expert"),
        (f"{GRANITE} tp=2 parallel.redundant_experts=33", "use at most 32"),
        (f"{GRANITE} tp=2 quant=w8a8_int8 moe=triton_kernels", "moe=triton_kernels"),
        ("device=cpu dp=65", "at 64 or less"),
    ],
)
def test_other_spreads_that_cannot_work(overrides, expected):
    assert expected in str(refusal(overrides))


def test_the_command_refuses_before_it_looks_for_weights(v3, tmp_path):
    shutil.copytree(v3, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    result = run_command(f"model.path={tmp_path}", "tp=3", "server.port=0")
    assert result.returncode == 2 and "tp can be 1, 2, 4, 8" in result.stderr
    assert "Traceback" not in result.stderr


def test_nodes_must_share_the_ranks_equally(v3):
    with pytest.raises(ConfigError, match="use a multiple of 3"):
        make_plan(compose([f"model.path={v3}", "device=cpu", "tp=2"]), Launch(count=3))


@pytest.mark.parametrize(
    "change",
    [
        "tp=4",
        "pp=2",
        "dtype=bfloat16",
        "parallel=dp_attention",
        "parallel.dispatcher=all_to_all",
        "parallel.redundant_experts=2",
        "cache=none",
        "cache.pool_tokens=2048",
        "model.max_len=512",
        "scheduler.max_running=3",
        "seed=1",
    ],
)
def test_a_mismatch_between_nodes_names_the_key(v3, change):
    first = plan_for(v3, "tp=2", "parallel=expert")
    check_same(first, replace(first, cache_dir="/elsewhere", launch=Launch(index=1, count=2)))
    with pytest.raises(ConfigError, match=f"disagree on {change.split('=')[0]}:"):
        check_same(first, plan_for(v3, "tp=2", "parallel=expert", change))
