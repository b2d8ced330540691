"""A sweep of task=bench or task=eval: run the trials, rank them, and write what was found."""

import logging
import math
import re
import shlex
from datetime import datetime
from pathlib import Path

from msgspec import structs

from framework.config.compose import Composed
from framework.config.overrides import as_override, hide_keys
from framework.config.saving import as_recipe
from framework.errors import ConfigError
from framework.files import write_json, write_whole
from framework.measure.endpoint import printable
from framework.measure.summary import accuracy_fault
from framework.sweep.launchers import make_launcher
from framework.sweep.ranking import OBJECTIVES, finalists, objective, rank
from framework.sweep.records import Ranking, Sweep, claim
from framework.sweep.report import as_html
from framework.sweep.search import Search
from framework.sweep.space import Cell, Space
from framework.sweep.table import as_csv, print_tables
from framework.sweep.trials import Entry, TrialRunner

logger = logging.getLogger(__name__)

RECIPE_HEADER = "# The best of a sweep."
# How hard a workload is driven, as against what it is.
PACE = {"clients": 1, "rate": None, "requests": None}


def run_study(space: Space, task: str) -> int:
    study = Study(space, task)
    search = Search(space, task, study.folder, study.launcher.free_gpus) if space.searches else None
    with claim(study.folder):
        logger.info("Results go to %s; the objective is %s", study.folder, OBJECTIVES[task])
        try:
            if search:
                search.run(study.try_cells)
            else:
                study.run_grid(space.grid())
            study.repeat_finalists()
        except (KeyboardInterrupt, SystemExit):
            logger.warning("Interrupted; the same command goes on from here")
            raise
        return study.conclude()


class Study:
    def __init__(self, space: Space, task: str) -> None:
        self._space, self._task = space, task
        self.folder = space.folder or space.default_folder(task)
        self.launcher = make_launcher(space, self.folder)
        self._runner = TrialRunner(space, self.folder, self.launcher)
        self._entries: list[Entry] = []

    def run_grid(self, cells: list[Cell]) -> None:
        """Every cell is planned before the first one runs, so a mistake shows at once."""
        self._entries = [self._runner.prepare(cell, n) for n, cell in enumerate(cells, 1)]
        self._measure(self._entries, f" of {len(cells)}")

    def try_cells(self, points: list[dict[str, str]]) -> list[float]:
        """The objectives, for a sweeper, which may ask for a cell more than once."""
        known = len(self._entries)
        entries = [self._entry_at(point) for point in points]
        self._measure(self._entries[known:], "")
        return [self._objective(entry) for entry in entries]

    def repeat_finalists(self) -> None:
        """A repeat can change the order, and so who the finalists are."""
        while self._task == "bench":
            once = [t for r in self._rankings() for t in finalists(r) if len(t.runs) < 2]
            if not once:
                return
            entries = [self._entries[trial.number - 1] for trial in once]
            self._runner.run(entries, lambda trial: "Finalist, second run")

    def conclude(self) -> int:
        rankings = self._rankings()
        contested = [ranking for ranking in rankings if ranking.slo]
        written = set()
        for index, ranking in enumerate(contested, 1):
            self._annotate(ranking)
            config = self._entries[ranking.winner - 1].config if ranking.winner else None
            if config and self._task == "bench" and config.task.options["url"] is None:
                ranking.recipe = f"best-{index}.yaml" if len(contested) > 1 else "best.yaml"
                self._write_recipe(ranking, config)
                written.add(self.folder / ranking.recipe)
        for file in set(self.folder.glob("best*.yaml")) - written:
            if file.read_bytes().startswith(RECIPE_HEADER.encode()):  # no longer the best
                file.replace(file.with_suffix(".yaml.old"))
        sweep = Sweep(
            task=self._task,
            command=self._space.command(),
            date=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
            objective=OBJECTIVES[self._task],
            rankings=rankings,
        )
        write_json(self.folder / "results.json", sweep)
        write_whole(self.folder / "results.csv", as_csv(sweep))
        write_whole(self.folder / "report.html", as_html(sweep, self.folder))
        print_tables(sweep)
        print(f"The report is {printable(str(self.folder / 'report.html'))}, beside CSV and JSON.")
        statuses = {entry.trial.status for entry in self._entries}
        if statuses == {"skipped"}:
            raise ConfigError(f"no cell can run; the first: {self._entries[0].trial.reason}")
        complete = statuses <= {"measured", "skipped"} and any(r.winner for r in rankings)
        return 0 if complete else 1

    def _entry_at(self, point: dict[str, str]) -> Entry:
        cell = self._space.cell(point, number := len(self._entries) + 1)
        swept = [hide_keys(text) for text in cell.swept]
        entry = next((each for each in self._entries if each.trial.swept == swept), None)
        if entry is None:
            self._entries.append(entry := self._runner.prepare(cell, number))
        return entry

    def _objective(self, entry: Entry) -> float:
        """A cell that failed, or misses an accuracy limit, gets the worst value."""
        runs = entry.trial.runs
        if not (entry.config and runs) or accuracy_fault(runs[0].accuracy, entry.config.slo):
            return 0.0 if self._task == "bench" else math.inf
        return objective(runs[0])

    def _measure(self, entries: list[Entry], of_all: str) -> None:
        for trial in (entry.trial for entry in entries if entry.trial.status == "measured"):
            logger.info("Trial %d%s: %s, resumed", trial.number, of_all, printable(trial.label))
        pending = [entry for entry in entries if entry.trial.status == "pending"]
        self._runner.run(pending, lambda trial: f"Trial {trial.number}{of_all}")
        for entry in entries:
            self._runner.export(entry)

    def _rankings(self) -> list[Ranking]:
        """Goodput on one workload says nothing about another, so each is ranked by itself."""
        rankings: dict[object, Ranking] = {}
        for entry in sorted(self._entries, key=lambda each: each.config is None):
            if config := entry.config:
                key = repr(structs.replace(config.workload, **PACE)), config.slo, config.input
                workload = config.workload.name if self._task == "bench" else None
                ranking = rankings.setdefault(
                    key, Ranking(workload=workload, slo=config.slo, trials=[])
                )
            else:
                if not rankings:
                    rankings[None] = Ranking(workload=None, slo=None, trials=[])
                ranking = next(iter(rankings.values()))
            ranking.trials.append(entry.trial)
        for ranking in rankings.values():
            rank(ranking, self._task)
        return list(rankings.values())

    def _annotate(self, ranking: Ranking) -> None:
        tied = [trial for trial in ranking.trials if trial.rank == 1]
        if not tied:
            measured = any(trial.runs for trial in ranking.trials)
            ranking.notes.append("No trial met the limits." if measured else "No trial ran.")
        elif len(tied) > 1 and ranking.noise:
            decider = " The most accurate is kept." if tied[0].runs[0].accuracy else ""
            ranking.notes.append(
                f"{len(tied)} trials tie for first place, within noise of {ranking.noise:.1%}."
                + decider
            )
        configs = [self._entries[t.number - 1].config for t in ranking.trials if t.runs]
        if any(config and config.model.weights == "random" for config in configs):
            ranking.notes.append("Random weights measure speed alone, so accuracy is not ranked.")
        if changed := sorted({key for c in configs if c for key in c.model.config_overrides}):
            ranking.notes.append(f"The model's own config is overridden: {', '.join(changed)}.")

    def _write_recipe(self, ranking: Ranking, config: Composed) -> None:
        assert ranking.recipe
        file, header = self.folder / ranking.recipe, [RECIPE_HEADER]
        serve = ["partita", *(f"--config-dir={each}" for each in config.origin.config_dirs)]
        serve.append(_recipe_override(file))
        if config.model.weights == "random":
            header.append("# It has random weights: to deploy, add model.weights=checkpoint.")
            serve.append("model.weights=checkpoint")
        write_whole(file, "\n".join([*header, as_recipe(config)]).encode())
        ranking.serve = shlex.join(serve)


def _recipe_override(file: Path) -> str:
    plain = re.fullmatch(r"[\w./-]+", str(file), re.ASCII)
    return f"recipe={file}" if plain else as_override("recipe", str(file))
