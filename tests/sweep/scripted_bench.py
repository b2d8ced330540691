"""Stands in for task=bench in a trial's process: `seed` says how fast it is, or how it fails."""

import os
import signal
import time
from pathlib import Path

from framework.errors import CheckpointError
from framework.files import write_json
from framework.measure.results import Load, Percentiles, Result

KILLED, FAULTY, STUCK, WORKER_KILLED = 1, 2, 3, 4
SWEEP = (
    *("-m", "--config-dir=mine", "task=bench"),
    *("device=cpu", "model.weights=random", "workload=single"),
)


def run(config):
    with Path("calls").open("a") as calls:
        print(config.seed, file=calls)
    if config.seed == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == FAULTY:
        raise CheckpointError("<b>unlucky</b>")
    if config.seed == WORKER_KILLED:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)  # or it might still write its result
    if config.seed == STUCK or Path(f"hold-{config.seed}").exists():
        Path("stuck").write_text(str(os.getpid()))
        time.sleep(600)
    if config.device == "cuda":
        use_gpus(config)
    model = config.model.served_name or "scripted"
    write_json(Path(config.output), result(config.seed, model=model, gpus=config.dp))


def use_gpus(config):
    """Fails if another trial has one of them. No trial ends before two have begun."""
    devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    for device in devices:
        Path(f"held-{device}").touch(exist_ok=False)
    with Path("used").open("a") as used:
        print(config.dp, *devices, file=used)
    while len(Path("used").read_text().splitlines()) < 2:
        time.sleep(0.05)
    for device in devices:
        Path(f"held-{device}").unlink()


def result(goodput, meets_slo=True, model="scripted", **fields):
    ms = Percentiles(p50=10, p90=20, p99=30)
    rates = dict.fromkeys(("requests_s", "output_tok_s", "prompt_tok_s", "goodput_tok_s"), goodput)
    load = Load(
        **rates,
        **dict.fromkeys(("ttft_ms", "tpot_ms", "latency_ms"), ms),
        rate=None,
        requests=8,
        failed=0,
        seconds=1,
        within_slo=1 if meets_slo else 0.5,
        meets_slo=meets_slo,
    )
    return Result(task="bench", model=model, load=load, **fields)
