"""Rerun the serving table of docs/performance.md on one H100.

    python benchmarks/serving.py [--models 8b,0.6b] [--workloads chat,long] [override ...]

Each checkpoint is written to --scratch, served as by default with a context of 32,768, and removed.
A cell is tokens a second, then its ratio to vLLM and its share of the limit, where they are known.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from statistics import geometric_mean

from models import MODELS

from framework.config.compose import compose
from framework.errors import PartitaError
from framework.measure.endpoint import Endpoint
from framework.measure.speed import LoadGenerator
from framework.measure.workloads import Workload

ROOT = Path(__file__).resolve().parent.parent
PORT = 8217
START_LIMIT_SECONDS = 600
SCRATCH = Path("/dev/shm/partita-benchmark")
WORKLOADS = ("single", "chat", "batch", "prefill", "prefix")  # a mean is over these
ALL_WORKLOADS = (*WORKLOADS, "long", "agent", "penalty", "logprobs", "grammar")
# Tokens a second, in the order of ALL_WORKLOADS. docs/performance.md says how both were found.
# vLLM 0.36.0. It is not quoted where it compiled kernels meanwhile, or under `grammar`, where the
# made-up vocabulary may have slowed it.
PEER = {
    "v3-rank-int8": (485, 3011, 11571, 102810, 5441, 209.6, 1117),
    "30b-fp8": (229, 2427, 11052, 68209, 5023),
    "14b-fp8": (137, 2109, 8683, 28134, 2917),
    "8b": (155, 2571, 11245, 39723, 3624, 69.5, 547, 6380, 3820),
    "8b-int4": (218, 3080, 11155, 37668, 3869),
    "35b-fp8": (283, 1382, 4089, 63610, 1237, 154.1, 486),
    "oss-20b": (316,),
}
# vLLM 0.26.0, for the models that the newer one has not run.
OLDER_PEER = {
    "lite-int8": (289, 1661, 8701, 66282, 3701),
    "0.6b": (601, 6711, 21931, 312813, 8072),
}
# A roofline estimate for the H100.
LIMITS = {
    "v3-rank-int8": (1560, 6980, 35700, 436000, 10600, 529, 2970),
    "lite-int8": (1100, 5870, 40700, 270000, 11200, 319, 1770),
    "30b-fp8": (885, 3130, 19100, 177000, 5600, 148, 976),
    "14b-fp8": (203, 4570, 17200, 50700, 8960, 80, 656),
    "8b": (198, 4630, 18100, 52800, 9140, 90, 687),
    "0.6b": (2460, 17500, 57800, 591000, 34300, 371, 2110),
    "8b-int4": (617, 6810, 18100, 52800, 14900, 100, 974),
    "35b-fp8": (831, 3450, 11100, 272000, 4870, 382, 1720),
    "27b-fp8": (110, 2460, 5640, 29900, 3920, 66, 504),
    "oss-20b": (807, 7100, 47900, 123000, 13900, 244, 1660),
}


def server(overrides: list[str], log: Path, port: int = PORT) -> AbstractContextManager[float]:
    return started([sys.executable, ROOT / "run.py", f"server.port={port}", *overrides], log, port)


@contextmanager
def started(command: list, log: Path, port: int) -> Iterator[float]:
    """A running server, and the seconds that it took to become healthy."""
    launched = time.monotonic()
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        while process.poll() is None and time.monotonic() < launched + START_LIMIT_SECONDS:
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).close()
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"the server did not start:\n{log.read_text()[-2500:]}")
        yield time.monotonic() - launched
    finally:
        process.terminate()
        process.wait()


@contextmanager
def checkpoint(name: str, scratch: Path) -> Iterator[list[str]]:
    """The overrides that serve it. Another process writes it, so that this one holds no GPU."""
    folder = scratch / name
    try:
        if not (folder / "tokenizer_config.json").exists():
            writer = ROOT / "benchmarks" / "write_checkpoint.py"
            subprocess.run([sys.executable, writer, name, folder], check=True)
        yield [*MODELS[name].overrides, f"model.path={folder}", "model.max_len=32768"]
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def workload_of(name: str, overrides: Sequence[str] = ()) -> Workload:
    config = compose([f"workload={name}", *overrides])
    return Workload(config.workload, config.seed, None)


def run_workload(workload: Workload, port: int = PORT) -> dict[str, float]:
    """As `task=bench` runs it, but every reply must have the length that was asked for."""
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    load, _ = LoadGenerator(endpoint, None, workload, compose([]).slo).run(find_rate=False)
    asked = sum(request.fields["max_tokens"] for request in workload.requests)
    if (found := round(load.output_tok_s * load.seconds)) != asked:
        cause = load.first_error or "replies ended early"
        raise PartitaError(f"{workload.config.name} gave {found} of {asked} tokens: {cause}")
    return {
        "output_tok_s": load.output_tok_s,
        "prompt_tok_s": load.prompt_tok_s,
        "ttft_p50_ms": load.ttft_ms.p50,
        "ttft_p99_ms": load.ttft_ms.p99,
        "tpot_p50_ms": load.tpot_ms.p50 if load.tpot_ms else 0.0,
    }


def measure(name: str, args: argparse.Namespace, result: dict) -> None:
    """Fill in `result`, which so keeps what came before a failure."""
    known = max(len(PEER.get(name, ())), len(LIMITS[name]))
    workloads = args.workloads.split(",") if args.workloads else ALL_WORKLOADS[:known]
    log = args.scratch / f"{name}.log"
    log.write_text("")
    try:
        with checkpoint(name, args.scratch) as own:
            with server([*own, *args.overrides], log) as seconds:
                result["start_seconds"] = [seconds]
                for workload in workloads:
                    result[workload] = run_workload(workload_of(workload))
            if args.restart:
                with server([*own, *args.overrides], log) as seconds:
                    result["start_seconds"].append(seconds)
    finally:
        print(*re.findall(r"Weights take .*|ERROR.*", log.read_text()), sep="\n")


def rates(result: dict) -> dict[str, float]:
    """Prompt tokens a second for `prefill`, and output tokens otherwise."""
    measured = (workload for workload in ALL_WORKLOADS if workload in result)
    return {w: result[w]["prompt_tok_s" if w == "prefill" else "output_tok_s"] for w in measured}


def ratios(name: str, result: dict, table: dict = PEER | OLDER_PEER) -> dict[str, float]:
    theirs = dict(zip(ALL_WORKLOADS, table.get(name, ()), strict=False))
    return {w: rate / theirs[w] for w, rate in rates(result).items() if w in theirs}


def summary(name: str, result: dict) -> str:
    gains, shares, cells = ratios(name, result), ratios(name, result, LIMITS), []
    for w, rate in rates(result).items():
        notes = [f"{gains[w]:.2f}"] if w in gains else []
        notes += [f"{shares[w]:.0%}"] if w in shares else []
        cells.append(f"{w} {rate:,.1f}" + (f" ({', '.join(notes)})" if notes else ""))
    if gains.keys() >= set(WORKLOADS):
        release = "0.26.0" if name in OLDER_PEER else "0.36.0"
        cells.append(f"mean {geometric_mean(map(gains.get, WORKLOADS)):.2f} of vLLM {release}")
    if chat := result.get("chat"):
        cells.append("chat's first token {ttft_p50_ms:.0f} / {ttft_p99_ms:.0f} ms".format(**chat))
    cells += [f"start {seconds:.1f} s" for seconds in result.get("start_seconds", ())]
    return " | ".join([name, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--workloads", help="by default, those with a peer's figure or a limit")
    parser.add_argument("--restart", action="store_true", help="also time a second start")
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    parser.add_argument("--json", type=Path)
    args = parser.parse_intermixed_args()
    for names, known in ((args.models, MODELS), (args.workloads, ALL_WORKLOADS)):
        if names and (unknown := set(names.split(",")) - set(known)):
            parser.error(f"{min(unknown)} is not one of {', '.join(known)}")
    args.scratch.mkdir(parents=True, exist_ok=True)
    results, failed = {}, False
    for name in args.models.split(","):
        try:
            measure(name, args, results.setdefault(name, {}))
        except (RuntimeError, PartitaError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", flush=True)
            failed = True
        print(summary(name, results[name]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    sys.exit(failed)


if __name__ == "__main__":
    main()
