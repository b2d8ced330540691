"""Grammars: compiled by llguidance off the step loop, then followed token by token."""

import copy
import functools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from framework.arithmetic import cdiv
from framework.engine.mask_costs import Account, MaskCosts, usual_mask_seconds
from framework.errors import CheckpointError
from framework.protocol import Grammar, Submit
from framework.tokenizer_files import read_tokenizer

COMPILE_SECONDS = 20.0
COMPILE_THREADS, COPY_THREADS = 4, 2
CACHED_GRAMMARS = 32
# Bounded, or a model that is unsure of the next value can write white space until max_tokens.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


class Vocabulary:
    """llguidance's view of a tokenizer, and the model's masks made from its own."""

    def __init__(self, tokenizer_file: Path, size: int) -> None:
        try:
            spec = msgspec.json.decode(read_tokenizer(tokenizer_file.parent))
        except CheckpointError as error:
            raise ValueError(str(error)) from None
        spec["padding"] = spec["truncation"] = None
        added = spec.setdefault("added_tokens", [])
        # Stop tokens differ by request, so llguidance gets an end token that is never drawn.
        end = max([len(spec["model"]["vocab"]), *(token["id"] + 1 for token in added)])
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added.append({"id": end, "content": "<|end of grammar|>", "special": True, **flags})
        self.tokenizer = LLTokenizer(
            msgspec.json.encode(spec).decode(), n_vocab=max(size, end + 1), eos_token=end
        )
        self._shared = min(size, end)  # the ids that both tokenizer and model have
        self.empty_mask = bytes(4 * cdiv(size, 32))
        self.usual_seconds = usual_mask_seconds(size)

    def mask(self, matcher: LLMatcher) -> bytearray:
        whole, bits = divmod(self._shared, 8)
        mask = bytearray(matcher.compute_bitmask())
        mask[whole] &= (1 << bits) - 1
        mask[whole + 1 :] = self.empty_mask[whole + 1 :]
        del mask[len(self.empty_mask) :]
        return mask


class Matcher:
    """One request's place in its grammar: the scheduler's `Constraint`."""

    def __init__(
        self,
        matcher: LLMatcher,
        vocabulary: Vocabulary,
        stop_tokens: tuple[int, ...],
        account: Account | None = None,
    ) -> None:
        self._account = account
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self.mask = vocabulary.empty_mask
        self.complete = False
        self.error: str | None = None
        self.seconds = 0.0
        self._next: tuple[int, Matcher] | None = None  # a token, and the place after it
        self._look_ahead()

    def advance(self, token: int) -> None:
        if self._next and self._next[0] == token:
            vars(self).update(vars(self._next[1]))
        else:
            self._take(token, shared=False)

    def masks_along(self, tokens: list[int]) -> list[bytes]:
        place, masks = self, [self.mask]
        for token in tokens:
            if not place._goes_on_with(token):
                break
            if not (place._next and place._next[0] == token):
                # A copy takes microseconds, and llguidance cannot roll every grammar back.
                following = copy.copy(place)
                following._take(token, shared=True)
                place._next = token, following
            place = place._next[1]
            masks.append(place.mask)
        return masks

    def _goes_on_with(self, token: int) -> bool:
        if self.complete or self.error or token < 0 or token in self._stop_tokens:
            return False
        return bool(self.mask[token >> 3] >> (token & 7) & 1)

    def _take(self, token: int, shared: bool) -> None:
        """If `shared`, another place still needs llguidance's matcher as it is."""
        account, self._next = self._account, None
        if account and account.overdrawn:
            self.error = (
                f"grammar: it holds up each step, beyond {account.limit_seconds:g} s "
                "(server.limits.match_seconds); remove ambiguous rules, or ask for fewer replies"
            )
            return
        began = time.thread_time()  # not the wall clock: a busy machine is not the grammar's fault
        if shared:
            self._matcher = self._matcher.deep_copy()
        self._matcher.consume_token(token)
        self._look_ahead()
        spent = time.thread_time() - began
        self.seconds += (spent - self.seconds) / 4  # llguidance repeats some masks at no cost
        if account:
            account.costs.charge(account, spent - self._vocabulary.usual_seconds)

    def _look_ahead(self) -> None:
        # Only the next mask tells for certain that nothing can follow, so it is made at once.
        accepting = self._matcher.is_accepting()
        if accepting and self._matcher.is_stopped():
            self.complete = True
            return
        mask = self._vocabulary.mask(self._matcher)
        for token in self._stop_tokens:
            mask[token >> 3] &= ~(1 << (token & 7))
        if mask == self._vocabulary.empty_mask and accepting and not self._matcher.is_error():
            self.complete = True
        elif self._matcher.is_error():
            self.error = f"grammar: {self._matcher.get_error()}"
        elif mask == self._vocabulary.empty_mask:
            self.error = "grammar: it can continue only with a stop token, or not at all"
        else:
            for token in self._stop_tokens if accepting else ():
                mask[token >> 3] |= 1 << (token & 7)
            self.mask = bytes(mask)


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
