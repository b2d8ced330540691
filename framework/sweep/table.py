"""Trials as rows: the columns, the terminal's table and the CSV file."""

import csv
import io
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from framework.measure.endpoint import printable
from framework.measure.results import Result
from framework.measure.summary import figure, latency_target
from framework.planner.hardware import GIB
from framework.sweep.records import Ranking, Sweep, Trial

FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Column:
    name: str  # in the CSV file
    heading: str
    unit: str
    pattern: str | None  # None: whole numbers, with decimals for small ones
    read: Callable[[Result], float | None]

    def value(self, trial: Trial) -> float | None:
        """The mean of the runs that have it."""
        values = [value for value in map(self.read, trial.runs) if value is not None]
        return fmean(values) if values else None

    def text(self, trial: Trial) -> str:
        value = self.value(trial)
        if value is None:
            return ""
        return format(value, self.pattern) if self.pattern else figure(value)


def _field(path: str, divisor: float = 1) -> Callable[[Result], float | None]:
    def read(result: Result) -> float | None:
        value: object = result
        for name in path.split("."):
            value = getattr(value, name, None)
        return value / divisor if isinstance(value, int | float) else None

    return read


COLUMNS = {
    column.name: column
    for column in (
        Column("goodput_tok_s_per_gpu", "Goodput", "tok/s/GPU", None, _field("goodput_per_gpu")),
        Column("output_tok_s", "Output", "tok/s", None, _field("load.output_tok_s")),
        Column("prompt_tok_s", "Prompt", "tok/s", None, _field("load.prompt_tok_s")),
        Column("rate", "Rate", "req/s", None, _field("load.rate")),
        Column("within_slo", "In target", "", ".1%", _field("load.within_slo")),
        Column("ttft_p50_ms", "TTFT p50", "ms", None, _field("load.ttft_ms.p50")),
        Column("ttft_p99_ms", "TTFT p99", "ms", None, _field("load.ttft_ms.p99")),
        Column("tpot_p50_ms", "TPOT p50", "ms", ",.2f", _field("load.tpot_ms.p50")),
        Column("tpot_p99_ms", "TPOT p99", "ms", ",.2f", _field("load.tpot_ms.p99")),
        Column("perplexity", "Perplexity", "", ",.3f", _field("accuracy.perplexity")),
        Column("kl", "KL", "nats", ".5f", _field("accuracy.kl")),
        Column("top1_agreement", "Top-1", "agrees", ".1%", _field("accuracy.top1_agreement")),
        Column("start_seconds", "Start", "s", ".1f", _field("start_seconds")),
        Column("gpu_memory_gib", "GPU", "GiB", ".1f", _field("gpu_memory_bytes", GIB)),
        Column("host_memory_gib", "Host", "GiB", ".1f", _field("host_memory_bytes", GIB)),
        Column("kv_tokens", "KV pool", "tokens", ",.0f", _field("kv_tokens")),
        Column("gpus", "GPUs", "", ".0f", _field("gpus")),
    )
}
IN_TERMINAL = {
    "bench": ("goodput_tok_s_per_gpu", "rate", "ttft_p99_ms", "tpot_p99_ms", "kl"),
    "eval": ("perplexity", "kl", "top1_agreement"),
}


def filled(ranking: Ranking, names: tuple[str, ...]) -> list[Column]:
    """Those of these columns that any trial has a figure for."""
    columns = (COLUMNS[name] for name in names)
    return [c for c in columns if any(c.value(trial) is not None for trial in ranking.trials)]


def place(trial: Trial, ranking: Ranking) -> str:
    shared = sum(other.rank == trial.rank for other in ranking.trials) > 1
    return "" if trial.rank is None else f"{trial.rank}{'=' * shared}"


def limits(ranking: Ranking) -> list[str]:
    if (slo := ranking.slo) is None:
        return []
    stated = [latency_target(slo)] if ranking.workload and slo.limits_latency else []
    if slo.max_kl is not None:
        stated.append(f"KL up to {slo.max_kl:g}")
    if slo.min_top1_agreement is not None:
        stated.append(f"top-1 agreement from {slo.min_top1_agreement:.1%}")
    return stated


def print_tables(sweep: Sweep) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file has no edge to fold at
    for ranking in sweep.rankings:
        columns = filled(ranking, IN_TERMINAL[sweep.task])
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        table.add_column("#", no_wrap=True)
        table.add_column("Trial", overflow="fold")
        for column in columns:
            table.add_column(f"{column.heading}\n{column.unit}", justify="right", no_wrap=True)
        for trial in filter(lambda each: each.objective is not None, ranking.trials):
            cells = [place(trial, ranking), trial.label, *(c.text(trial) for c in columns)]
            style = "bold" if trial.number == ranking.winner else None
            table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
        title = [f"workload={ranking.workload}"] if ranking.workload else []
        _print_line("; ".join([*title, *limits(ranking)]))
        if table.rows:
            console.print(table)
        for trial in filter(lambda each: each.reason, ranking.trials):
            outcome = "unranked" if trial.status == "measured" else trial.status
            _print_line(f"{outcome} {trial.label}: {' '.join(str(trial.reason).split())}")
        for note in ranking.notes:
            _print_line(note)
        for trial in filter(lambda each: each.number == ranking.winner, ranking.trials):
            _print_line(f"Best: {trial.label}")
        if ranking.serve:
            _print_line(f"Serve it with: {ranking.serve}")


def as_csv(sweep: Sweep) -> bytes:
    """One row a trial. The byte order mark tells spreadsheets that it is UTF-8."""
    file = io.StringIO()
    writer = csv.writer(file)
    keys = [text.partition("=")[0] for text in sweep.rankings[0].trials[0].swept]
    first = ["trial", "ranking", "rank", "winner", "status", *keys, "served_model", "runs"]
    writer.writerow(map(_as_text, [*first, *COLUMNS, "reason", "overrides"]))
    for index, ranking in enumerate(sweep.rankings, 1):
        for trial in ranking.trials:
            model = trial.runs[0].model if trial.runs else ""
            values = (column.value(trial) for column in COLUMNS.values())
            writer.writerow(
                [
                    *(trial.number, index, trial.rank, int(trial.number == ranking.winner)),
                    trial.status,
                    *(_as_text(text.partition("=")[2]) for text in trial.swept),
                    *(_as_text(model), len(trial.runs)),
                    *(None if value is None else f"{value:.8g}" for value in values),
                    *(_as_text(trial.reason or ""), _as_text(shlex.join(trial.overrides))),
                ]
            )
    return file.getvalue().encode("utf-8-sig")


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _print_line(text: str) -> None:
    if text:
        print(printable(text))
