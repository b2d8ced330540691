"""Compiling grammars with llguidance, off the step loop."""

import functools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits

from framework.engine.mask_costs import Account, MaskCosts
from framework.engine.matcher import Matcher, Vocabulary
from framework.protocol import Grammar, Submit

COMPILE_SECONDS = 20.0
COMPILE_THREADS, COPY_THREADS = 4, 2
CACHED_GRAMMARS = 32
# Bounded, or a model that is unsure of the next value can write white space until max_tokens.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


class GrammarCompiler:
    """Holds requests while their grammars compile. Its methods never block.

    `locate` gives the tokenizer.json and the model's vocabulary size, at the first grammar.
    """

    def __init__(
        self, locate: Callable[[], tuple[Path, int]], limit_seconds: float = COMPILE_SECONDS
    ) -> None:
        self.costs = MaskCosts()
        self._limit_seconds = limit_seconds
        self._compilers = ThreadPoolExecutor(COMPILE_THREADS, thread_name_prefix="grammar")
        # Apart, so that a cached grammar never waits for another's compilation.
        self._copiers = ThreadPoolExecutor(COPY_THREADS, thread_name_prefix="cached-grammar")
        self._jobs: dict[int, tuple[Submit, Future[Matcher]]] = {}
        self._deadlines: dict[int, float] = {}  # of the jobs that a thread is working on
        self._done: deque[int] = deque()
        self._vocabulary = functools.cache(lambda: Vocabulary(*locate()))
        self._vocabulary_lock = threading.Lock()
        self._cache: OrderedDict[Grammar, LLMatcher] = OrderedDict()
        self._cache_lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def start(self, request: Submit, grammar: Grammar) -> None:
        account = self.costs.account(request.mask_budget) if request.mask_budget else None
        cached = self._cached(grammar)
        threads = self._compilers if cached is None else self._copiers
        job = threads.submit(self._prepare, request, grammar, cached, account)
        self._jobs[request.id] = (request, job)
        job.add_done_callback(lambda _: self._done.append(request.id))

    def cancel(self, request_id: int) -> bool:
        """Drop a request, and say whether it was here."""
        if request_id not in self._jobs:
            return False
        self._jobs.pop(request_id)[1].cancel()
        return True

    def collect(self) -> list[tuple[Submit, Matcher | str]]:
        """The requests whose wait is over, each with its matcher or the reason for having none."""
        outcomes: list[tuple[Submit, Matcher | str]] = []
        while self._done:
            if entry := self._jobs.pop(self._done.popleft(), None):
                request, job = entry
                error = job.exception()
                outcome = f"grammar: {error}" if error else job.result().error or job.result()
                outcomes.append((request, outcome))
        for request_id, deadline in self._deadlines.copy().items() if self._jobs else ():
            if time.monotonic() >= deadline and (entry := self._jobs.pop(request_id, None)):
                # A running compilation cannot be stopped, but llguidance bounds its work.
                outcomes.append((entry[0], f"grammar: not compiled in {self._limit_seconds:g} s"))
        return outcomes

    def _prepare(
        self, request: Submit, grammar: Grammar, cached: LLMatcher | None, account: Account | None
    ) -> Matcher:
        # The time limit starts only now: waiting for a thread says nothing about a grammar.
        self._deadlines[request.id] = time.monotonic() + self._limit_seconds
        try:
            with self._vocabulary_lock:
                vocabulary = self._vocabulary()
            compiled = cached or self._cached(grammar) or self._compile(grammar, vocabulary)
            return Matcher(compiled.deep_copy(), vocabulary, request.stop_token_ids, account)
        finally:
            del self._deadlines[request.id]

    def _cached(self, grammar: Grammar) -> LLMatcher | None:
        with self._cache_lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
            return self._cache.get(grammar)

    def _compile(self, grammar: Grammar, vocabulary: Vocabulary) -> LLMatcher:
        compiled = _compile(grammar, vocabulary)
        with self._cache_lock:
            self._cache[grammar] = compiled
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return compiled


def _compile(grammar: Grammar, vocabulary: Vocabulary) -> LLMatcher:
    if grammar.kind == "json_schema":
        source = LLMatcher.grammar_from_json_schema(
            grammar.text, defaults={"whitespace_pattern": JSON_WHITESPACE}
        )
    elif grammar.kind == "regex":
        source = LLMatcher.grammar_from_regex(grammar.text)
    else:
        source = LLMatcher.grammar_from_lark(grammar.text)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher
