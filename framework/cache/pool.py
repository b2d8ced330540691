"""The KV pool's pages. Each is free, private to one request, or in the prefix tree."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from framework.cache.radix import Namespace, Node, RadixTree

KEY_BYTES = 8


@dataclass(slots=True, eq=False)
class PageTable:
    """One request's pages, in order of position."""

    namespace: Namespace
    keys: bytes = b""  # one integer a position, packed so that a page's key is a slice
    pages: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # the nodes of the leading, shared pages
    # Pages that the last refused claim needed. Until that many exist, no lookup is repeated.
    awaited: int = 0

    @property
    def keyed_positions(self) -> int:
        return len(self.keys) // KEY_BYTES

    def add_keys(self, keys: list[int]) -> None:
        self.keys += array("q", keys).tobytes()

    def tip(self) -> Node | Namespace:
        return self.path[-1] if self.path else self.namespace


class PagePool:
    def __init__(self, total: int, page_size: int, reuse_prefixes: bool, lfu: bool = False) -> None:
        self.total = total
        self.page_size = page_size
        self.reuse_prefixes = reuse_prefixes
        self._free = list(range(total, 0, -1))  # page 0 is for padding
        self._tree = RadixTree(by_frequency=lfu)

    @property
    def cached(self) -> int:
        """Pages that only the prefix tree holds."""
        return self._tree.evictable

    @property
    def available(self) -> int:
        return len(self._free) + self._tree.evictable

    def claim(self, table: PageTable, positions: int, reusable: int, spare: int) -> int | None:
        """Fill an empty table with pages for `positions`, if that leaves `spare` available.

        Returns how many positions came from the cache, at most `reusable`; None if refused.
        """
        available = self.available - spare
        if available < table.awaited:
            return None
        path = self._tree.match(table.namespace, self._contents(table, reusable))
        wanted = -(-positions // self.page_size)
        needed = wanted - sum(1 for node in path if node.pins)
        if available < needed:
            table.awaited = needed
            return None
        self._tree.pin(path)
        table.awaited = 0
        table.path = path
        self._fill(table, wanted, reusable)
        return len(table.path) * self.page_size

    def reach(self, table: PageTable, reusable: int) -> int:
        """How many positions an empty table would find on the device now."""
        path = self._tree.match(table.namespace, self._contents(table, reusable))
        return len(path) * self.page_size

    def grow(self, table: PageTable) -> None:
        """Add one page. One must be available."""
        table.pages += self._take(1)

    def publish(self, table: PageTable, positions: int) -> None:
        """Share the whole pages within the first `positions`, which the table goes on using."""
        for content in self._contents(table, positions):
            parent = table.tip()
            if self._tree.child(parent, content) is not None:
                # Pinning the tree's copy beside our own would hold two pages for one, and a
                # request as long as the pool could not finish. `release` shares the rest.
                return
            table.path.append(self._insert(parent, content, table.pages[len(table.path)]))

    def release(self, table: PageTable, positions: int) -> None:
        """Empty the table. Whole pages within the first `positions` stay in the cache."""
        for content in self._contents(table, positions):
            parent, page = table.tip(), table.pages[len(table.path)]
            node = self._tree.child(parent, content)
            if node is None:
                node = self._insert(parent, content, page)
            else:
                self._tree.pin([node])
                self._free.append(page)
            table.path.append(node)
        self._free += reversed(table.pages[len(table.path) :])
        self._unpin(table.path)
        table.pages, table.path = [], []

    def flush(self) -> None:
        self._free += [node.page for node in self._tree.evict(self._tree.evictable)]

    def check_idle(self) -> None:
        """With no request running, every page must be free or evictable."""
        if self.available != self.total or len(self._tree) != self.cached:
            raise RuntimeError(
                f"KV pages are unaccounted for: of {self.total}, {len(self._free)} are free and "
                f"{len(self._tree)} are cached, {len(self._tree) - self.cached} of them pinned"
            )

    def _fill(self, table: PageTable, pages: int, reusable: int) -> None:
        table.pages = [node.page for node in table.path] + self._take(pages - len(table.path))

    def _insert(self, parent: Node | Namespace, content: bytes, page: int) -> Node:
        return self._tree.insert(parent, content, page)

    def _unpin(self, path: list[Node]) -> None:
        self._tree.unpin(path)

    def _evict(self, count: int) -> list[Node]:
        return self._tree.evict(count)

    def _take(self, count: int) -> list[int]:
        kept = max(len(self._free) - count, 0)
        pages = self._free[kept:][::-1]
        del self._free[kept:]
        return pages + [node.page for node in self._evict(count - len(pages))]

    def _contents(self, table: PageTable, positions: int) -> Iterator[bytes]:
        """The keys of the whole pages that follow the table's path, up to `positions`."""
        width = self.page_size * KEY_BYTES
        pages = positions // self.page_size if self.reuse_prefixes else 0
        keys = table.keys
        return (
            keys[at : at + width] for at in range(len(table.path) * width, pages * width, width)
        )
