"""Stands in for task=bench in a trial's process: `seed` says how fast it is, or how it fails."""

import os
import signal
import time
from pathlib import Path

from framework.errors import CheckpointError
from framework.files import write_json
from framework.measure.results import Load, Percentiles, Result

KILLED, FAULTY, STUCK = 1, 2, 3


def run(config):
    with Path("calls").open("a") as calls:
        print(config.seed, file=calls)
    if config.seed == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == FAULTY:
        raise CheckpointError("<b>unlucky</b>")
    if config.seed == STUCK:
        time.sleep(600)
    model = config.model.served_name or "scripted"
    write_json(Path(config.output), result(config.seed, model=model, gpus=config.dp))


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
