"""What a config costs in accuracy: its scores on a text, against those of a reference config."""

import contextlib
import logging
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, structs
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from framework.checkpoint import fetch_metadata
from framework.config.compose import Composed
from framework.config.tree import leaves
from framework.config.values import Section
from framework.errors import ConfigError, PartitaError
from framework.files import read_jsonl, read_text, write_whole
from framework.frontend.tokenizer import Tokenizer
from framework.measure.endpoint import Endpoint
from framework.measure.identity import digest, stamp
from framework.measure.launch import serve
from framework.measure.results import Accuracy
from framework.measure.scores import TOP_TOKENS, Scores, compare, score
from framework.planner.plan import Plan
from framework.planner.planning import make_plan
from framework.tokenizer_files.bpe import NoTokenizer

logger = logging.getLogger(__name__)

Planner = Callable[[Composed], Plan]  # a sweep may plan for another machine

SAMPLE = Path(__file__).with_name("sample.txt")
SCORING_SERVER = {"server.limits.logprobs": TOP_TOKENS}
# The reference is the checkpoint as it is stored, with nothing chosen that could cost accuracy.
REFERENCE_KEYS = dict.fromkeys(("quant", "attention", "moe", "dtype", "cache.dtype"), "auto")
REFERENCE_KEYS |= dict.fromkeys(
    ("speculative", "lora"), "none"
)  # they take memory, and change no score
# Parts of a plan that change no score, so configs that differ in them share a reference.
NEUTRAL = (
    "reasons",
    "notes",
    "served_name",
    "max_len",
    "memory_fraction",
    "scheduler",
    "sampler",
    "cache",
)
KEPT_REFERENCES = 4


class Scoring(Section, frozen=True, kw_only=True):
    reference: dict[str, Any] | None = {}
    window: Annotated[int, Meta(ge=2)] = 1024
    max_tokens: Annotated[int, Meta(ge=1)] = 32768


class Evaluator:
    """Making one checks the text and both configs, before any model is loaded."""

    def __init__(
        self, config: Composed, plan: Plan, options: Scoring, planner: Planner = make_plan
    ) -> None:
        if plan.checkpoint.random_weights:
            raise ConfigError(
                "model.weights=random has no accuracy to measure; use model.weights=checkpoint"
            )
        documents = read_documents(config.input)
        self._plan = plan
        self._reference = plan_reference(config, options.reference, planner)
        plans = [plan, self._reference[1]] if self._reference else [plan]
        size = min(options.window, *(each.max_len for each in plans))
        windows = [_windows(each, documents, size, options.max_tokens) for each in plans]
        if windows[0] != windows[-1]:
            raise ConfigError(
                "task.reference has another tokenizer, so tokens cannot be compared; "
                "for perplexity alone, use task.reference=null"
            )
        if not windows[0]:
            raise ConfigError(f"input={config.input} is too short: it needs two tokens in a row")
        self._windows = windows[0]
        self._scores: Scores | None = None

    def score(self, endpoint: Endpoint) -> None:
        """`endpoint` must serve the config with SCORING_SERVER."""
        self._scores = self._score(endpoint, self._plan)

    def accuracy(self) -> Accuracy:
        """Call it once the config's own server has ended: the reference needs its memory."""
        assert self._scores
        return compare(self._scores, self._reference_scores(self._scores))

    def _score(self, endpoint: Endpoint, plan: Plan) -> Scores:
        logger.info("Scoring %d tokens", sum(len(window) - 1 for window in self._windows))
        return score(endpoint, self._windows, plan.checkpoint.architecture().vocabulary)

    def _reference_scores(self, own: Scores) -> Scores | None:
        if self._reference is None:
            return None
        config, plan = self._reference
        file = Path(plan.cache_dir, "references", f"{_identity(plan, self._windows)}.safetensors")
        if structs.replace(plan, reasons={}) == structs.replace(self._plan, reasons={}):
            logger.info("This config is its own reference")
            scores = own
        else:
            with contextlib.suppress(OSError, SafetensorError, TypeError):
                scores = Scores(**safetensors.load_file(file))
                logger.info("The reference's scores are in the cache")
                return scores
            logger.info("Starting the reference")
            with serve(config.origin, SCORING_SERVER) as server:
                scores = self._score(server.endpoint, plan)
        _remember(file, scores)
        return scores


def plan_reference(
    config: Composed, changes: dict[str, Any] | None, planner: Planner = make_plan
) -> tuple[Composed, Plan] | None:
    if changes is None:
        return None
    try:
        values = {"task": "serve"} | REFERENCE_KEYS | dict(leaves(changes))
        reference = config.origin.changed(values).compose()
        return reference, planner(reference)
    except ConfigError as error:
        raise ConfigError(
            f"task.reference: {error}\nChange the reference as in task.reference.quant=fp8, or "
            "measure perplexity alone with task.reference=null"
        ) from None


def read_documents(path: str | None) -> list[str]:
    if path is None or not path.lower().endswith((".jsonl", ".ndjson")):
        return [read_text(path or str(SAMPLE), "input").strip()]
    documents = []
    for place, value in read_jsonl(path, "input"):
        text = value.get("text", value.get("prompt")) if isinstance(value, dict) else value
        if not isinstance(text, str):
            raise ConfigError(f'{place}: use {{"text": "..."}}')
        documents.append(text)
    return documents


def _windows(plan: Plan, documents: list[str], size: int, limit: int) -> list[list[int]]:
    """Runs of tokens that do not overlap, each after BOS if the model has one."""
    folder = fetch_metadata(plan.checkpoint.path, plan.checkpoint.revision)
    try:
        tokenizer = Tokenizer(folder)
    except NoTokenizer as error:
        raise ConfigError(f"model.path={plan.checkpoint.path} cannot read text: {error}") from None
    start = tokenizer.encode("", True)[:1]
    step = size - len(start)
    windows: list[list[int]] = []
    for document in documents:
        tokens = tokenizer.encode(document, False)
        for first in range(0, len(tokens), step):
            if not limit:
                logger.info("The text goes on past task.max_tokens; the rest is left out")
                return windows
            if len(window := (start + tokens[first : first + step])[: limit + 1]) > 1:
                windows.append(window)
                limit -= len(window) - 1
    return windows


def _identity(plan: Plan, windows: list[list[int]]) -> str:
    """Changes with the config, the text, the checkpoint's files and our own code."""
    values = {key: value for key, value in msgspec.to_builtins(plan).items() if key not in NEUTRAL}
    checkpoint = stamp(fetch_metadata(plan.checkpoint.path, plan.checkpoint.revision), "*")
    packages = (resources.files(name) for name in ("framework", "model_zoo", "partita_kernels"))
    code = [stamp(Path(str(package)), "**/*.py") for package in packages]
    return digest(values, plan.cache.fp8, windows, checkpoint, code)


def _remember(file: Path, scores: Scores) -> None:
    with contextlib.suppress(OSError, PartitaError):  # the cache may be read-only
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, safetensors.save(vars(scores)))
        by_age = sorted(file.parent.glob("*.safetensors"), key=lambda each: each.stat().st_mtime)
        for old in by_age[:-KEPT_REFERENCES]:
            old.unlink()
