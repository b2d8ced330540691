"""Which pages the host tier holds, and the copies that the next step must make."""

from collections import OrderedDict

from framework.cache.journal import HOST, Journal
from framework.cache.radix import Node

Copies = list[tuple[int, int]]  # (from, to)


class HostSlots:
    """Pages by the digest of their prefix, so the tier needs no tree. Callers touch a child before
    its parent, and the least recently used page is then seldom one that others hang on."""

    def __init__(self, total: int, journal: Journal | None) -> None:
        self.total, self._journal = total, journal
        self.clear()

    def __len__(self) -> int:
        return self.total - len(self._free)

    def clear(self) -> None:
        self._free = list(reversed(range(self.total)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._reading: dict[bytes, int] = {}  # by the next step, so no store may take them
        self._stores: dict[int, int] = {}  # pages by slot
        self._loads: Copies = []

    def keep(self, nodes: list[Node]) -> None:
        """Copy the pages that are missing. Children come before their parents."""
        dropped, added = [], []
        for node in nodes[-max(1, self.total - len(self._reading)) :]:
            if node.digest in self._slots:
                self._slots.move_to_end(node.digest)
            elif node.digest not in self._reading and (self._free or self._slots):
                if not self._free:
                    digest, slot = self._slots.popitem(last=False)
                    dropped.append(digest)
                    self._free.append(slot)
                self._slots[node.digest] = slot = self._free.pop()
                self._stores[slot] = node.page
                added.append(node)
        if self._journal:
            self._journal.removed(dropped, HOST)
            for node in reversed(added):
                self._journal.stored(node, HOST)

    def reserve(self, digest: bytes) -> int | None:
        """The slot that holds this page, which stays there until the next step has read it."""
        if digest in self._slots:
            self._reading[digest] = self._slots.pop(digest)
        return self._reading.get(digest)

    def load(self, slot: int, page: int) -> None:
        self._loads.append((slot, page))

    def take_copies(self) -> tuple[Copies, Copies]:
        """Stores and loads, to be made in that order and before the step's own writes."""
        copies = [(page, slot) for slot, page in self._stores.items()], self._loads
        self._slots.update(reversed(self._reading.items()))
        self._reading, self._stores, self._loads = {}, {}, []
        return copies

    def check(self) -> None:
        if len(self._free) + len(self._slots) + len(self._reading) != self.total:
            raise RuntimeError(f"host pages are unaccounted for: {len(self._slots)} are held")
