"""Ordering trials, and telling a real difference from noise."""

import math
from collections.abc import Sequence
from statistics import fmean

from framework.config.measuring import SloConfig
from framework.measure.results import Result
from framework.measure.summary import accuracy_fault
from framework.sweep.records import Ranking, Trial

OBJECTIVES = {
    "bench": "goodput per GPU, in output tokens a second",
    "eval": "KL from the reference, or without one perplexity",
}
LEAST_NOISE = 0.02  # two runs can agree by luck
FINALIST_MARGIN = 0.10
MOST_FINALISTS = 4


def objective(result: Result) -> float:
    if result.goodput_per_gpu is not None:
        return result.goodput_per_gpu
    assert result.accuracy
    return result.accuracy.perplexity if result.accuracy.kl is None else result.accuracy.kl


def rank(ranking: Ranking, task: str) -> None:
    """Only trials within the limits get a rank. It may be called again after more runs."""
    measured = [trial for trial in ranking.trials if trial.status == "measured"]
    for trial in ranking.trials:
        trial.rank = trial.objective = None
    for trial in measured:
        assert ranking.slo
        trial.objective = fmean(map(objective, trial.runs))
        trial.reason = _fault(trial, ranking.slo)
    sign = -1 if task == "bench" else 1
    ranking.trials.sort(
        key=lambda t: (t.objective is None, bool(t.reason), sign * (t.objective or 0), t.number)
    )
    eligible = [
        trial for trial in ranking.trials if trial.status == "measured" and not trial.reason
    ]
    ranking.noise = _noise(eligible) if task == "bench" and eligible else None
    leader = None
    for place, trial in enumerate(eligible, 1):
        if leader is None or _gap(leader, trial) > (ranking.noise or 0):
            leader, leader_place = trial, place
        trial.rank = leader_place
    tied = [trial for trial in eligible if trial.rank == 1]
    repeated = [trial for trial in tied if len(trial.runs) > 1]
    ranking.winner = min(repeated or tied, key=_kl).number if tied else None


def finalists(ranking: Ranking) -> list[Trial]:
    """The best two, and those close behind."""
    ranked = [trial for trial in ranking.trials if trial.rank][:MOST_FINALISTS]
    return ranked[:2] + [t for t in ranked[2:] if _gap(ranked[0], t) <= FINALIST_MARGIN]


def _fault(trial: Trial, slo: SloConfig) -> str | None:
    for load in filter(None, (run.load for run in trial.runs)):
        if not load.meets_slo and load.failed:
            return f"{load.failed} of {load.requests} requests failed: {load.first_error}"
        if not load.meets_slo:
            return f"{load.within_slo:.1%} of requests met the latency target"
    return accuracy_fault(trial.runs[0].accuracy, slo)


def _noise(trials: Sequence[Trial]) -> float:
    """The widest relative difference between one trial's own runs."""
    repeats = [[objective(run) for run in trial.runs] for trial in trials]
    return max(LEAST_NOISE, *((max(r) - min(r)) / fmean(r) if any(r) else 0 for r in repeats))


def _gap(a: Trial, b: Trial) -> float:
    first, second = a.objective or 0, b.objective or 0
    return 0 if first == second else abs(first - second) / fmean((first, second))


def _kl(trial: Trial) -> float:
    """Of trials that tie in speed the most accurate wins, and failing that the first."""
    accuracy = trial.runs[0].accuracy
    return math.inf if accuracy is None or accuracy.kl is None else accuracy.kl
