"""One run of the search, as the user sees it: a progress bar, then the gains."""

import logging
import math
import time
from typing import Any

import torch
from rich import progress
from rich.console import Console

from framework.config.schema import Config
from framework.errors import ConfigError, PartitaError
from framework.files import triton_folder, tuned_folder
from framework.planner.plan import Plan
from framework.runner.startup.tuned_tables import open_tables
from framework.tuning.bench import Bench, GpuBench
from framework.tuning.compilers import Compilers
from framework.tuning.gemms import Gemm
from framework.tuning.search import Search
from framework.tuning.store import Store
from framework.tuning.survey import find_gemms
from partita_kernels.cache_folder import use_cache_folder
from partita_kernels.gemm.tuned import MOST_TOKENS, step_of

logger = logging.getLogger(__name__)


def _claim_gpu(cache_dir: str) -> tuple[Bench, str]:
    """The bench, and the GPU's name."""
    if not torch.cuda.is_available():
        raise ConfigError("task=tune times kernels on a GPU, and torch finds none here")
    use_cache_folder(triton_folder(cache_dir))
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    bench = GpuBench(tuned_folder(cache_dir) / f".{gpu.uuid}.lock")
    return bench, gpu.name


def _token_counts(wanted: list[int] | None, plan: Plan) -> list[int]:
    for tokens in wanted or ():
        if tokens != step_of(tokens):
            raise ConfigError(
                f"task.tokens has {tokens}: use powers of two up to {MOST_TOKENS}, "
                f"such as {step_of(tokens)}"
            )
    gathered = plan.tp if plan.parallel.mode == "dp_attention" else 1
    most = step_of(plan.scheduler.max_batch_tokens * gathered)
    return sorted(set(wanted or (1 << power for power in range(most.bit_length()))))


def tune(
    config: Config, plan: Plan, tokens: list[int] | None, compilers: Compilers, deadline: float
) -> list[dict[str, Any]]:
    """Search, print the gains, and return them."""
    token_counts, folder = _token_counts(tokens, plan), tuned_folder(plan.cache_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        bench, device = _claim_gpu(plan.cache_dir)
    except OSError as error:
        raise ConfigError(f"cache_dir={plan.cache_dir}: {error.strerror}; use another") from None
    gemms = {
        gemm: counts
        for gemm in find_gemms(config, plan)
        if (counts := list(filter(gemm.uses_tiles, token_counts)))
    }
    if not gemms:
        raise ConfigError(
            "this config has nothing to tune: tables serve the experts of moe=triton, and the "
            "dense layers of every format but quant=none, torchao and NVFP4's w4a4, at the token "
            "counts that no kernel without tiles takes"
        )
    store = Store(folder, device)
    search = Search(bench, compilers, store, open_tables(plan.cache_dir, device))
    for gemm, counts in gemms.items():
        search.add(gemm, counts)
    logger.info("Tuning %d GEMMs at %d token counts", len(gemms), len(token_counts))
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}")
    with progress.Progress("Tuning", *columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=len(search.cells))

        def show(finished: int) -> None:
            left = max(0.0, deadline - time.monotonic())
            text = f"{search.trials} trials, at most {left:.0f} s left"
            bar.update(task, completed=finished, description=text)

        search.run(deadline, show)
    for cause, count in search.failures.most_common(5):
        logger.warning("Skipped %d candidates: %s", count, cause)
    all_failed = all(min(cell.times.values(), default=0) == math.inf for cell in search.cells)
    if search.failures and all_failed:
        raise PartitaError(f"no tile could be timed: {next(iter(search.failures))}")
    return _report(gemms, store)


def _report(gemms: dict[Gemm, list[int]], store: Store) -> list[dict[str, Any]]:
    rows, unfinished = [], 0
    for gemm, token_counts in gemms.items():
        shape = gemm.shape
        print(f"{shape}\n  tokens  rules, us  tuned, us    gain")
        entries = store.read(shape).entries
        for tokens in token_counts:
            entry = entries.get(tokens)
            unfinished += not (entry and entry.finished)
            if not (entry and (own := entry.microseconds) and (rules := entry.rules_microseconds)):
                print(f"{tokens:8}  nothing faster so far")
                continue
            gain = f"{rules / own - 1:+7.1%}" if entry.tiles else "  rules"
            print(
                f"{tokens:8} {rules:10.1f} {own:10.1f} {gain}{'' if entry.finished else ' so far'}"
            )
            times = {"rules_microseconds": rules, "microseconds": own, "finished": entry.finished}
            rows.append({"shape": str(shape), "tokens": tokens, **times})
    print(f"Tables are in {store.folder}.")
    if unfinished:
        print(f"{unfinished} searches are unfinished; run the same command again to go on.")
    return rows
