"""Finding stop strings and stop patterns in a text that arrives in pieces."""

from collections.abc import Sequence
from typing import Protocol


class Pattern(Protocol):
    """The part of an llguidance matcher that finds a regular expression, a byte at a time."""

    def deep_copy(self) -> "Pattern": ...
    def try_consume_tokens(self, tokens: list[int]) -> int: ...
    def is_accepting(self) -> bool: ...


def partial_match(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that could grow into a marker starts, or len(text)."""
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
        self, strings: Sequence[str], patterns: dict[str, Pattern], keep_match: bool
    ) -> None:
        self._strings = strings
        self._patterns = {regex: pattern.deep_copy() for regex, pattern in patterns.items()}
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, armed: bool) -> str:
        """The text that is safe to send. Nothing matches until `armed`, for `min_tokens`."""
        old = len(self._held)
        text = self._held + text
        if armed and (matches := self._matches(text, old)):
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._keep_match else start]
        safe = partial_match(text, self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str, old: int) -> list[tuple[int, int, str]]:
        """The end, start and name of each stop that ends in the new text."""
        matches = []
        for string in self._strings:
            at = text.find(string, max(0, old - len(string) + 1))
            if at >= 0:
                matches.append((at + len(string), at, string))
        for regex, pattern in self._patterns.items():
            data = text[old:].encode()
            used = pattern.try_consume_tokens(list(data))
            if pattern.is_accepting():
                end = old + len(data[:used].decode(errors="ignore"))
                matches.append((end, end, regex))  # its start is sent already, so all of it stays
        return matches
