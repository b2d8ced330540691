"""Which blocks the host tier holds, and the copies that the next step must make."""

from collections import OrderedDict

from framework.cache.journal import HOST, Journal
from framework.cache.pool import Block, Copies
from framework.cache.radix import Node, RadixTree

Key = tuple[int, Node]  # a group, and a node


class HostPages:
    """Callers touch a child before its parent, so the least recently used block seldom has
    descendants here."""

    def __init__(self, total: int, tree: RadixTree, journal: Journal | None) -> None:
        self.total, self._tree, self._journal = total, tree, journal
        self._free = list(reversed(range(total)))
        self._held: OrderedDict[Key, list[int]] = OrderedDict()  # least recently used first
        self._reading: dict[Key, list[int]] = {}  # by the next step, so no store may take them
        self._reading_pages = 0
        self._stores: dict[int, int] = {}  # the device's pages, by the host's
        self._loads: Copies = []

    def __len__(self) -> int:
        return self.total - len(self._free)

    def __contains__(self, key: Key) -> bool:
        return key in self._held or key in self._reading

    def clear(self) -> None:
        self.take_copies()
        while self._held:
            self._drop_oldest()

    def keep(self, blocks: list[Block]) -> None:
        """Store those that are not here yet. If not all fit, the last do: parents come last."""
        room, first = self.total - self._reading_pages, len(blocks)
        while first and (room := room - len(blocks[first - 1].pages)) >= 0:
            first -= 1
        dropped, added = [], []
        for block in blocks[first:]:
            if (key := (block.group, block.node)) in self._held:
                self._held.move_to_end(key)
            elif key not in self._reading:
                while len(self._free) < len(block.pages):
                    dropped.append(self._drop_oldest())
                self._held[key] = pages = [self._free.pop() for _ in block.pages]
                self._stores.update(zip(pages, block.pages, strict=True))
                block.node.holders += 1
                added.append(key)
        if self._journal:
            self._journal.removed(dropped, HOST)
            for key in reversed(added):
                self._journal.stored(*key, HOST)

    def reserve(self, key: Key) -> int:
        """Keep a block here until the next step has read it. Returns its size in pages."""
        if key in self._held:
            self._reading[key] = self._held.pop(key)
            self._reading_pages += len(self._reading[key])
        return len(self._reading[key])

    def load(self, key: Key, pages: list[int]) -> None:
        self._loads += zip(self._reading[key], pages, strict=True)

    def take_copies(self) -> tuple[Copies, Copies]:
        """Stores and loads, to be made in that order and before the step's own writes."""
        copies = [(page, own) for own, page in self._stores.items()], self._loads
        self._held.update(reversed(self._reading.items()))
        self._reading, self._reading_pages, self._stores, self._loads = {}, 0, {}, []
        return copies

    def _drop_oldest(self) -> Key:
        key, pages = self._held.popitem(last=False)
        self._free += pages
        self._tree.let_go(key[1])
        return key
