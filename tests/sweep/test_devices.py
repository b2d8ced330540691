"""Trials side by side, on a stand-in list of GPUs."""

import json
import shutil

import pytest

from framework.measure import machine
from framework.sweep.devices import Machine, Need, reserve
from tests.support.server import PATIENCE, wait_for
from tests.sweep import stand_in_nvml

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def gpus(write, tmp_path, monkeypatch):
    """Sets the cards, by the GiB that other programs use of each. The last is of another kind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "pynvml", stand_in_nvml)
    shutil.copy(stand_in_nvml.__file__, tmp_path / "pynvml.py")
    write("torch/__init__.py", "")
    write("torch/version.py", "cuda = '13.0'\n")

    def gpus(**used):
        cards = [{"uuid": uuid, "name": H100, "used": gib} for uuid, gib in used.items()]
        cards.append({"uuid": "other", "name": "NVIDIA L4", "used": 0})
        write("gpus.new", json.dumps(cards)).replace("gpus")  # a sweep may be reading it

    return gpus


def test_only_free_visible_gpus_of_one_kind_are_taken_while_there_are_enough(gpus, monkeypatch):
    gpus(a=70, b=0, c=1, d=0)
    assert Machine().candidates(3) == ("b", "c", "d")
    assert Machine().candidates(4) == ("a", "b", "c", "d")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    assert Machine().candidates(1) == ("d",)


def test_a_job_gets_all_its_gpus_or_none(gpus, tmp_path):
    def take(count):
        return reserve(Need(gpus=count, among=("a", "b", "c"), gpu_locks=tmp_path))

    gpus(a=0, b=0, c=0)
    with take(2) as first:
        assert first.devices == ("a", "b") and take(2) is None
        with take(1) as second:
            assert second.devices == ("c",) and take(1) is None
    gpus(a=30, b=0, c=0)  # another program has come since
    assert take(3) is None
    with take(2) as third:
        assert third.devices == ("b", "c")


def test_a_trials_memory_leaves_out_its_neighbours(gpus, monkeypatch):
    gpus(a=70, b=5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "b")
    assert machine.gpu_bytes_in_use() == 5 * 2**30


@pytest.mark.parametrize(
    "choice",
    [
        ["hydra/launcher=basic"],
        pytest.param(["hydra/launcher=joblib", "hydra.launcher.n_jobs=4"], marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=submitit_local"], marks=pytest.mark.slow),
    ],
)
def test_trials_run_side_by_side_and_never_two_on_one_gpu(sweep, gpus, tmp_path, choice):
    gpus(a=79, b=0, c=0, d=0)  # no trial would fit on the first
    run = sweep("device=cuda", "cache_dir=cache", "seed=50", "dp=1,2,3", *choice)
    assert run.returncode == 0, run.stderr
    used = [line.split() for line in (tmp_path / "used").read_text().splitlines()]
    assert sorted(int(dp) for dp, *_ in used) == [1, 1, 2, 2, 3]
    assert all(len(devices) == int(dp) and set(devices) <= set("bcd") for dp, *devices in used)


def test_a_sweep_waits_for_a_gpu_that_another_program_took_and_then_ends(
    running_sweep, gpus, tmp_path
):
    gpus(a=0)
    log, used = tmp_path / "log", tmp_path / "used"
    with (
        log.open("w") as stderr,
        running_sweep("device=cuda", "cache_dir=cache", "seed=50", stderr=stderr) as process,
    ):
        wait_for(lambda: used.exists() and used.read_text())
        gpus(a=30)
        used.write_text("\n\n")  # lets the first run end
        wait_for(lambda: "waits for GPUs that are in use" in log.read_text())
        assert (tmp_path / "calls").read_text().split() == ["50"]
        gpus(a=0)
        assert process.wait(PATIENCE) == 0, log.read_text()
    assert (tmp_path / "calls").read_text().split() == ["50", "50"]
    assert list(tmp_path.glob("multirun/*/best.yaml"))


@pytest.mark.slow
def test_optuna_asks_for_as_many_cells_as_there_are_free_gpus(sweep, gpus):
    gpus(a=0, b=0)
    optuna = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=1"
    run = sweep("device=cuda", "cache_dir=cache", *optuna, "seed=range(10,1000)")
    assert run.returncode == 0 and len(run.trials) == 2, run.stderr
