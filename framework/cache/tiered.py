"""A page pool whose pages have names: for a host tier under it, and for routers outside."""

from hashlib import blake2b

from framework.cache.host import Copies, HostSlots
from framework.cache.journal import DEVICE, Journal
from framework.cache.pool import PagePool, PageTable
from framework.cache.radix import Namespace, Node
from framework.planner.plan import CachePlan

LEAST_HITS = {"write_through": 1, "write_through_selective": 2}  # write_back waits for eviction


def _digest(before: bytes, content: bytes) -> bytes:
    return blake2b(before + content, digest_size=16).digest()


def _digest_of(tip: Node | Namespace) -> bytes:
    return tip.digest if isinstance(tip, Node) else _digest(b"", repr(tuple(tip)).encode())


class TieredPool(PagePool):
    def __init__(self, total: int, plan: CachePlan) -> None:
        super().__init__(total, plan.page_size, plan.reuse_prefixes, plan.eviction == "lfu")
        self.journal = Journal() if plan.events else None
        self.host = HostSlots(plan.host_pages, self.journal)
        self._least_hits = LEAST_HITS.get(plan.write_policy)
        self.loaded_pages = 0
        self._taken: list[int] = []

    def take_copies(self) -> tuple[Copies, Copies, list[int]]:
        """Stores, loads, and the pages that have changed hands since the last call."""
        taken, self._taken = self._taken, []
        return *self.host.take_copies(), taken

    def flush(self) -> None:
        super().flush()
        self.host.clear()
        if self.journal:
            self.journal.cleared()

    def check_idle(self) -> None:
        super().check_idle()
        self.host.check()

    def _fill(self, table: PageTable, pages: int, reusable: int) -> None:
        # Reserved first, since making room on the device may push other pages to the host.
        found, digest = [], _digest_of(table.tip())
        for content in self._contents(table, reusable):
            digest = _digest(digest, content)
            if (slot := self.host.reserve(digest)) is None:
                break
            found.append((content, slot))
        super()._fill(table, pages, reusable)
        for content, slot in found:
            page = table.pages[len(table.path)]
            self.host.load(slot, page)
            table.path.append(self._insert(table.tip(), content, page))
        self.loaded_pages += len(found)

    def _insert(self, parent: Node | Namespace, content: bytes, page: int) -> Node:
        node = super()._insert(parent, content, page)
        node.digest, node.adapter = _digest(_digest_of(parent), content), parent.adapter
        if self.journal:
            self.journal.stored(node, DEVICE)
        return node

    def _unpin(self, path: list[Node]) -> None:
        super()._unpin(path)
        if self._least_hits:
            self.host.keep([node for node in reversed(path) if node.hits >= self._least_hits])

    def _take(self, count: int) -> list[int]:
        pages = super()._take(count)
        if self.host.total:
            self._taken += pages
        return pages

    def _evict(self, count: int) -> list[Node]:
        nodes = super()._evict(count)
        if self._least_hits is None:
            self.host.keep(nodes)
        if self.journal:
            self.journal.removed([node.digest for node in nodes], DEVICE)
        return nodes


def build_pool(plan: CachePlan, pool_tokens: int) -> PagePool:
    total = pool_tokens // plan.page_size
    if plan.host_pages or plan.events:
        return TieredPool(total, plan)
    return PagePool(total, plan.page_size, plan.reuse_prefixes, plan.eviction == "lfu")
