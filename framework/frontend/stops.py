"""Finding stop strings and stop patterns in a text that arrives in pieces."""

import time
from collections.abc import Sequence
from typing import Protocol

from framework.frontend.errors import RequestError, shown

_CHEAP_CHARACTERS = 256  # stop strings of this length in all are not worth timing
_USUAL_SECONDS = 50e-6  # for a token; not counted, so that ordinary stops never fail
_LOOP_SHARE = 0.25  # of the event loop's time, which one call's slow stops may keep taking


class Pattern(Protocol):
    """The part of an llguidance matcher that finds a regular expression, a byte at a time."""

    def deep_copy(self) -> "Pattern": ...
    def try_consume_tokens(self, tokens: list[int]) -> int: ...
    def is_accepting(self) -> bool: ...
    def is_error(self) -> bool: ...


class StopBudget:
    """Stops are matched on the event loop, so a call whose stops hold it up must end."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._debt = self._charged_at = 0.0

    def charge(self, field: str, seconds: float) -> None:
        if seconds <= _USUAL_SECONDS:
            return
        now = time.monotonic()
        repaid = (now - self._charged_at) * _LOOP_SHARE
        self._debt, self._charged_at = max(self._debt - repaid, 0) + seconds - _USUAL_SECONDS, now
        if self._debt > self._limit_seconds:
            limit = f"{self._limit_seconds:g} s (server.limits.match_seconds)"
            raise RequestError(field, f"is too slow to match, beyond {limit}")


def partial_match(text: str, markers: Sequence[str]) -> int:
    """The start of the longest suffix of `text` that is a prefix of a marker, or len(text)."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


class Stops:
    """Passes text on, but holds back what may turn out to be a stop string."""

    def __init__(
        self,
        strings: Sequence[str],
        patterns: dict[str, Pattern],
        keep_match: bool,
        budget: StopBudget | None = None,
    ) -> None:
        self._strings = strings
        self._patterns = patterns
        self._matchers: dict[str, Pattern] = {}  # copied at first use, within the budget
        self._budget = budget if patterns or sum(map(len, strings)) > _CHEAP_CHARACTERS else None
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, armed: bool) -> str:
        """The text that is safe to send. Nothing matches until `armed`, for `min_tokens`."""
        if self._budget is None:
            return self._add(text, armed)
        began = time.thread_time()
        safe = self._add(text, armed)
        self._budget.charge("stop_regex" if self._patterns else "stop", time.thread_time() - began)
        return safe

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _add(self, text: str, armed: bool) -> str:
        if not armed:
            for regex in self._patterns:  # a match may start here, and end once armed
                rest = text.encode()
                while used := self._follow(regex, rest):
                    rest = rest[used:]
        old = len(self._held)
        text = self._held + text
        if armed and (matches := self._matches(text, old)):
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._keep_match else start]
        safe = partial_match(text, self._strings)
        self._held = text[safe:]
        return text[:safe]

    def _matches(self, text: str, old: int) -> list[tuple[int, int, str]]:
        """The end, start and name of each stop that ends in the new text."""
        matches = []
        for string in self._strings:
            at = text.find(string, max(0, old - len(string) + 1))
            if at >= 0:
                matches.append((at + len(string), at, string))
        for regex in self._patterns:
            data = text[old:].encode()
            if used := self._follow(regex, data):
                end = old + len(data[:used].decode(errors="ignore"))
                matches.append((end, end, regex))  # its start is sent already, so all of it stays
        return matches

    def _follow(self, regex: str, data: bytes) -> int:
        """The bytes of `data` that complete a match, or 0. After a match the search starts over."""
        matcher = self._matchers.pop(regex, None) or self._patterns[regex].deep_copy()
        used = matcher.try_consume_tokens(list(data))
        if matcher.is_error():
            raise RequestError("stop_regex", f"{shown(regex)} is too complex to follow")
        if matcher.is_accepting():
            return used
        self._matchers[regex] = matcher
        return 0
