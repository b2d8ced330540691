"""Hydra's launchers, with scripted trials."""

import json
import os
from contextlib import suppress

import psutil
import pytest

from tests.support.server import is_running, wait_for
from tests.sweep.scripted_bench import FAULTY, STUCK, SWEEP, WORKER_KILLED

PATIENCE = 300  # seconds
BASIC = ["hydra/launcher=basic"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
LOCAL = ["hydra/launcher=submitit_local"]
SLURM = ["hydra/launcher=submitit_slurm"]
# Reads the script before it answers, as Slurm does: submitit then moves the file.
SBATCH = """#!/bin/bash
script=$(tee -a submitted < "$1")
SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_PROCID=0 bash -c "$script" >/dev/null 2>&1 &
echo "Submitted batch job $$"
"""
SRUN = '#!/bin/bash\nshift 5\nexec "$@"\n'


def outcomes(run):
    return [(" ".join(t["swept"]), t["status"], t["rank"], len(t["runs"])) for t in run.trials]


@pytest.mark.parametrize("launcher", [BASIC, JOBLIB, LOCAL], ids=lambda words: words[0])
def test_every_launcher_gives_the_same_sweep_and_resumes_after_a_kill(
    sweep, running_sweep, write, tmp_path, launcher
):
    arguments = ["seed=50,-1,90", "server.api_key=s3cret", *launcher]
    hold, stuck = write("hold-90", ""), tmp_path / "stuck"
    with running_sweep(*arguments) as process:
        wait_for(
            lambda: process.poll() is not None or (stuck.exists() and stuck.read_text()), PATIENCE
        )
    with suppress(psutil.NoSuchProcess):
        trial = psutil.Process(int(stuck.read_text()))
        wait_for(lambda: not is_running(trial), PATIENCE)
    hold.unlink()
    finished = [50] * len(list(tmp_path.glob("multirun/*/trials/*.json")))
    assert finished or launcher == JOBLIB  # whose workers start in any order

    run = sweep(*arguments)
    assert run.returncode == 0, run.stderr
    assert sorted(finished + run.ran) == [50, 50, 90, 90]
    assert outcomes(run) == [
        ("seed=90", "measured", 1, 2),
        ("seed=50", "measured", 2, 2),
        ("seed=-1", "skipped", None, 0),
    ]
    recipe = (run.folder / "best.yaml").read_text().splitlines()
    assert recipe[2:] == ["defaults: []", "device: cpu", "seed: 90", "model:", "  weights: random"]
    files = {"best.yaml", "report.html", "results.csv", "results.json", "trials"}
    assert {file.name for file in run.folder.iterdir()} - {".submitit"} == files
    assert not any(b"s3cret" in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [JOBLIB, LOCAL], ids=lambda words: words[0])
def test_a_failure_or_a_timeout_loses_only_its_cell(sweep, launcher):
    run = sweep(f"seed={FAULTY},{STUCK},50", "hydra.launcher.timeout_min=0.2", *launcher)
    assert [trial["status"] for trial in run.trials] == ["measured", "failed", "timeout"]
    assert run.returncode == 1 and "unlucky" in run.trials[1]["reason"]


@pytest.mark.slow
def test_a_worker_that_dies_loses_only_its_cell(sweep):
    run = sweep(f"seed={WORKER_KILLED},50", *LOCAL)
    assert [trial["status"] for trial in run.trials] == ["measured", "failed"]
    assert "has not produced any output" in run.trials[1]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [JOBLIB, LOCAL], ids=lambda words: words[0])
def test_other_tasks_run_through_a_launcher(partita, tmp_path, launcher):
    cells = "model=qwen3_8b", "cache.dtype=fp8", "hardware=h100,a100_80gb", "output=plan.json"
    assert partita("-m", "task=plan", *cells, *launcher).returncode == 2
    plans = sorted(tmp_path.glob("plan-*.json"))
    assert [json.loads(plan.read_text())["fits"] for plan in plans] == [True, False]


@pytest.fixture
def slurm(write, tmp_path, monkeypatch):
    """Runs each job here at once, and gathers the scripts in the file `submitted`."""
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": "#!/bin/bash\n"}.items():
        write(f"bin/{name}", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


@pytest.mark.slow
def test_slurm_is_asked_for_each_trials_gpus_from_a_machine_with_none(sweep, slurm, tmp_path):
    cells = "device=auto", "model=qwen3_8b", "seed=50", "cache.dtype=fp8", "hardware=h100,a100_80gb"
    arguments = *cells, "dp=1,2", *SLURM, "hydra.launcher.partition=gpu"
    run = sweep(*arguments)
    assert [trial["status"] for trial in run.trials] == ["measured"] * 2 + ["skipped"] * 2
    scripts = (tmp_path / "submitted").read_text()
    asked = ("gpus-per-node=1", "gpus-per-node=2", "partition=gpu", "time=60")
    assert [scripts.count(f"#SBATCH --{each}\n") for each in asked] == [2, 2, 4, 4]
    assert sweep(*arguments).ran == []
    folder = f"hydra.sweep.dir={run.folder}"
    assert "as in hardware=h100" in sweep("device=auto", "seed=50", *SLURM, folder).stderr


@pytest.mark.slow
def test_slurms_own_refusal_is_the_trials_reason(sweep, slurm, write):
    write("bin/sbatch", "#!/bin/bash\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
    run = sweep("seed=50", *SLURM)
    assert run.returncode == 1 and "invalid partition" in run.trials[0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["hydra/launcher=ray"], "use one of basic, joblib"),
        ([*JOBLIB, "hydra.launcher.n_job=2"], "hydra.launcher.n_job"),
        ([*LOCAL, "hydra.launcher.tasks_per_node=2"], "use 1"),
        ([*LOCAL, "server={api_key:s3cret}"], "give keys in PARTITA_API_KEY"),
    ],
)
def test_a_launcher_that_cannot_be_honoured_is_refused(sweep, arguments, expected):
    run = sweep("seed=50", *arguments)
    assert (run.returncode, run.ran) == (2, []) and expected in run.stderr
    assert len(run.stderr.splitlines()) == 1 and "s3cret" not in run.stderr


@pytest.mark.slow
def test_an_experiment_holds_a_sweep_and_a_launcher_of_ones_own(sweep, partita, write, tmp_path):
    write("mine/hydra/launcher/ours.yaml", "defaults: [submitit_local]\nname: ${model.name}\n")
    write(
        "mine/experiment/seeds.yaml",
        """# @package _global_
defaults: [{override /hydra/launcher: ours}, {override /cache: none}]
server: {api_key: s3cret}
hydra:
  mode: MULTIRUN
  sweep: {dir: "runs/${model.name}"}
  sweeper: {params: {seed: "50,90"}}
""",
    )
    assert partita(*SWEEP[1:], "+experiment=seeds").returncode == 0
    run = sweep("+experiment=seeds")
    assert (run.ran, run.folder) == ([], tmp_path / "runs" / "smollm2")
    assert "override /cache: none" in (run.folder / "best.yaml").read_text()
    saved = [file.read_bytes() for file in run.folder.rglob("*") if file.is_file()]
    assert (run.folder / ".submitit").is_dir() and not any(b"s3cret" in data for data in saved)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [BASIC, JOBLIB, LOCAL], ids=lambda words: words[0])
def test_a_real_sweep_through_each_launcher(partita, checkpoints, tmp_path, launcher):
    cells = f"model.path={checkpoints('llama')}", "device=cpu", "attention=torch,triton"
    run = partita("-m", "+experiment=quick", *cells, "hydra.sweep.dir=out", *launcher)
    assert run.returncode == 0, run.stderr
    [ranking] = json.loads((tmp_path / "out" / "results.json").read_text())["rankings"]
    measured, skipped = ranking["trials"]
    assert [each["load"]["requests"] for each in measured["runs"]] == [8, 8]
    assert skipped["status"] == "skipped" and measured["runs"][0]["accuracy"]["kl"] < 1e-6
    assert "override /attention: torch" in (tmp_path / "out" / "best.yaml").read_text()
