"""Finished responses in memory, bounded in bytes and in age."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from framework.frontend.errors import RequestError, shown

DEFAULT_BYTES, DEFAULT_SECONDS = 256 * 2**20, 3600.0
_ENTRY_BYTES = 400  # what Python spends on an entry besides its JSON


class Stored(NamedTuple):
    """An entry holds its whole history, so it needs none of the responses that it continues."""

    response: bytes  # JSON
    items: bytes  # JSON: every input and output item so far
    expires: float

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + _ENTRY_BYTES


class Store:
    """The oldest go first. Requests are read in threads, hence the lock."""

    def __init__(self, most_bytes: int | None, seconds: float | None) -> None:
        self._most_bytes = DEFAULT_BYTES if most_bytes is None else most_bytes
        self._seconds = DEFAULT_SECONDS if seconds is None else seconds
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def put(self, name: str, response: bytes, items: bytes) -> bool:
        """Returns whether the response was stored."""
        entry = Stored(response, items, time.monotonic() + self._seconds)
        if entry.size > self._most_bytes or not self._seconds:
            return False
        with self._lock:
            self._entries[name] = entry
            self._bytes += entry.size
            self._evict()
        return True

    def get(self, name: str, field: str) -> Stored:
        with self._lock:
            self._evict()
            if entry := self._entries.get(name):
                return entry
        problem = (
            f"{shown(name)} is not stored. This server keeps responses in memory, for "
            f"{self._seconds:g} s (server.response_store_seconds) and up to {self._most_bytes} "
            "bytes in all (server.response_store_bytes); send the whole conversation as input"
        )
        raise RequestError(field, problem, 404)

    def delete(self, name: str, field: str) -> None:
        with self._lock:
            self._bytes -= self.get(name, field).size
            del self._entries[name]

    def _evict(self) -> None:
        now = time.monotonic()
        while oldest := next(iter(self._entries.values()), None):
            if self._bytes <= self._most_bytes and oldest.expires > now:
                return
            self._entries.popitem(last=False)
            self._bytes -= oldest.size
