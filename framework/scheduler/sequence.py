"""One request inside the scheduler: its tokens, and the results that it is still owed."""

from functools import lru_cache
from typing import Protocol

from framework.cache.radix import Namespace
from framework.cache.table import PageTable
from framework.protocol import Finish, Output, Submit, TokenLogprobs
from framework.scheduler.step import NOT_A_TOKEN, Extras

NO_ROW = -1
NO_TOKEN_ERROR = "no token could be sampled: the logits hold NaN, or every token is ruled out"


class Constraint(Protocol):
    """A grammar's state after the tokens so far."""

    mask: bytes  # the tokens that may come next
    complete: bool  # satisfied, and nothing more can follow
    error: str | None
    seconds: float  # that a token has taken lately

    def advance(self, token: int) -> None: ...

    def masks_along(self, tokens: list[int]) -> list[bytes]:
        """Without advancing: `mask`, then the one after each of `tokens`, for as long as the
        reply could go on that way."""


@lru_cache(maxsize=64)
def _ending_tokens(*stop_tokens: int) -> frozenset[int]:
    """Every step reads this for every sequence. A set that they share stays in the CPU cache."""
    return frozenset((*stop_tokens, NOT_A_TOKEN))


class Sequence:
    # Every step visits every running sequence.
    __slots__ = (
        "_experts", "_pooled", "_prompt_from", "_prompt_logprobs", "_reported", "bare_tokens",
        "boundary", "cached_tokens", "constraint", "draws", "ending_tokens", "finish", "id",
        "max_len", "max_positions", "passed_over", "request", "row", "scheduled", "table", "tokens",
        "turn",
    )  # fmt: skip

    def __init__(
        self,
        request: Submit,
        arrival: int,
        embedding_hashes: list[int] | None,
        constraint: Constraint | None,
    ) -> None:
        self.request = request
        self.id = request.id
        self.turn = (request.priority, arrival)  # lowest is served first and preempted last
        self.constraint = constraint
        self.tokens = request.prompt.copy()  # prompt and output, as far as the host has seen
        self.draws = request.max_tokens > 0 and not (constraint and constraint.complete)
        self.max_len = len(request.prompt) + (request.max_tokens if self.draws else 0)
        self.max_positions = self.max_len - self.draws  # the last token sampled is never computed
        self.ending_tokens = _ending_tokens(*request.stop_token_ids)

        self.passed_over = 0  # by later requests with longer cached prefixes
        self.row = NO_ROW
        self.table = PageTable(Namespace(request.cache_salt, request.adapter))
        if embedding_hashes is not None:
            self.table.add_hashes(embedding_hashes)
        self.scheduled = 0  # positions whose KV exists once the steps in flight have retired
        self.boundary = 0  # where its pages end, or `max_positions` if that comes first

        self.finish: Finish | None = None
        self.cached_tokens: int | None = None  # at its first admission
        self.bare_tokens = 0  # so many more outputs may hold nothing but their token
        self._reported = False  # whether the first output, with the prompt's results, has gone
        self._prompt_from = request.logprobs.prompt_from if request.logprobs else None
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._pooled: list[float] | None = None
        self._experts: list[list[list[int]]] = []

    @property
    def knows_next_input(self) -> bool:
        return self.scheduled < len(self.tokens)

    @property
    def computed(self) -> int:
        """The positions that will not be computed again, whatever becomes of drafts in flight."""
        return min(self.scheduled, len(self.tokens) - 1)

    @property
    def may_draft(self) -> bool:
        """Experts are reported by position, which the host must then know."""
        return not self.request.return_experts

    def update_keys(self) -> None:
        """Give the page table a cache key for each known token."""
        keyed = self.table.keyed_positions
        if not keyed and self.request.images:
            self.table.add_keys(self.request.prompt_keys())
            keyed = self.table.keyed_positions
        if fresh := self.tokens[keyed:] if keyed else self.tokens:
            self.table.add_keys(fresh)

    def reusable_positions(self) -> int:
        """How far a cache hit may reach: no result that is still owed may be skipped."""
        limit = len(self.tokens) - 1
        if self.request.return_experts:
            limit = min(limit, len(self._experts))
        if self._reported:
            return limit
        if self.request.pooling and self.request.pooling_modes != ("last",):
            return 0
        if self._prompt_from is not None:
            limit = min(limit, self._prompt_from + len(self._prompt_logprobs) - 1)
        return limit

    def absorb(
        self, start: int, count: int, tokens: list[int], extras: Extras | None
    ) -> Output | None:
        """Take one step's results. Returns nothing for a chunk that leaves tokens to compute."""
        if extras is not None:
            self._keep(start, extras)
        if not self.draws and start + count == self.max_positions:
            return self.end("stop" if self.constraint and self.constraint.complete else "length")
        if not tokens:
            return None
        known = len(self.tokens)
        error = None
        for token in tokens:
            self.finish, error = self._append(token)
            if self.finish:
                break
        output = self._output(self.tokens[known:], error)
        if extras is not None and extras.logprobs is not None:
            output.logprobs = extras.logprobs[: len(output.tokens)]
        return output

    def end(self, finish: Finish, error: str | None = None) -> Output:
        self.finish = finish
        return self._output([], error)

    def _keep(self, start: int, extras: Extras) -> None:
        # Stored by position, because a preempted sequence computes some positions twice.
        if extras.experts is not None:
            self._experts[start:] = extras.experts
        if self._reported:
            return
        if extras.prompt_logprobs and self._prompt_from is not None:
            self._prompt_logprobs[max(start + 1 - self._prompt_from, 0) :] = extras.prompt_logprobs
        if extras.pooled is not None:
            self._pooled = extras.pooled

    def _append(self, token: int) -> tuple[Finish | None, str | None]:
        if token == NOT_A_TOKEN:
            return "error", NO_TOKEN_ERROR
        self.tokens.append(token)
        if token in self.ending_tokens:
            return "stop", None
        if self.constraint is not None:
            self.constraint.advance(token)
            if self.constraint.error is not None:
                return "error", self.constraint.error
            if self.constraint.complete:
                return "stop", None
        return ("length" if len(self.tokens) == self.max_len else None), None

    def _output(self, tokens: list[int], error: str | None) -> Output:
        request = self.request
        output = Output(self.id, tokens, self.finish, error)
        if not self._reported:
            self._reported = True
            output.cached_tokens = self.cached_tokens or 0
            output.pooled = self._pooled
            if self._prompt_from is not None and self.finish not in ("abort", "error"):
                output.prompt_logprobs = self._prompt_logprobs
        if self.finish and request.return_experts:
            output.experts = self._experts
        more = self.finish or self.constraint or request.logprobs or request.return_experts
        self.bare_tokens = 0 if more else self.max_len - len(self.tokens) - 1
        return output
