"""The one pool that every cache group draws from.

Its pages are all of one size. Each is free, private to a request, or part of a shared block.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from msgspec import Struct

from framework.cache.radix import Node, RadixTree
from framework.planner.plan import CachePlan

MOST_HITS = 16  # under lfu, further uses protect a block no longer

Copies = list[tuple[int, int]]  # (from, to)
Holds = Callable[[Node], bool]


class Block(Struct, eq=False, gc=False):
    """What one group keeps at one node: KV for its tokens, or the state after them."""

    group: int
    node: Node
    pages: list[int]
    pins: int = 1
    hits: int = 1  # requests that have used it
    priority: int = 0  # while it is not pinned; the lowest is evicted first


class PagePool:
    def __init__(self, total: int, plan: CachePlan) -> None:
        self.total, self.tree = total, RadixTree()
        self.blocks: list[dict[Node, Block]] = [{} for _ in plan.groups]
        self.cached = 0  # pages of blocks that no request has pinned
        self._free = list(range(total, 0, -1))  # page 0 is for padding
        # By priority, then least recently used first.
        self._unpinned: defaultdict[int, OrderedDict[Block, None]] = defaultdict(OrderedDict)
        self._by_frequency = plan.eviction == "lfu"
        self._floor = 0  # the last evicted priority; it rises, so that old hits lose their weight

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    def holds(self, group: int) -> Holds:
        """Whether a request could be given the group's block at a node."""
        return self.blocks[group].__contains__

    def make_room(self, count: int) -> None:
        """Evict until so many pages are free. They must be available."""
        if count > len(self._free):
            self._evict(count - len(self._free))

    def take(self, count: int) -> list[int]:
        """So many pages must be available."""
        self.make_room(count)
        kept = len(self._free) - count
        pages = self._free[kept:][::-1]
        del self._free[kept:]
        return pages

    def free(self, pages: list[int]) -> None:
        self._free += reversed(pages)

    def share(self, group: int, node: Node, pages: list[int]) -> Block:
        """Make a pinned block of a request's own pages, at a node that has none of this group."""
        block = self.blocks[group][node] = Block(group, node, pages)
        node.holders += 1
        return block

    def reserve(self, group: int, nodes: list[Node]) -> None:
        """Pin a hit's blocks. All groups must do so before any takes a page."""
        found = self.blocks[group]
        self.pin([found[node] for node in nodes if node in found])

    def fetch(self, group: int, nodes: list[Node]) -> list[Block]:
        """The blocks that `reserve` found."""
        found = self.blocks[group]
        return [found[node] for node in nodes]

    def pin(self, blocks: list[Block]) -> None:
        for block in blocks:
            if not block.pins:
                del self._unpinned[block.priority][block]
                self.cached -= len(block.pages)
            block.pins += 1
            block.hits += 1

    def unpin(self, blocks: list[Block], lasting: bool = True) -> None:
        """They are evicted in this order. Unless `lasting`, a lower tier need not keep them."""
        for block in blocks:
            block.pins -= 1
            if not block.pins:
                if self._by_frequency:
                    block.priority = self._floor + min(block.hits, MOST_HITS)
                self._unpinned[block.priority][block] = None
                self.cached += len(block.pages)

    def discard(self, block: Block) -> None:
        """Evict a block that is not pinned, out of turn."""
        del self._unpinned[block.priority][block]
        self._remove([block])

    def take_transfers(self) -> tuple[Copies, Copies, list[int]]:
        """For a lower tier: stores, loads, and the pages that have changed hands."""
        return [], [], []

    def flush(self) -> None:
        self._remove(self._pop_victims(self.cached))

    def check_idle(self) -> None:
        """With no request running, every page must be free or evictable."""
        if self.available != self.total:
            raise RuntimeError(
                f"KV pages are unaccounted for: of {self.total}, {len(self._free)} are free and "
                f"{self.cached} are cached"
            )

    def _evict(self, pages: int) -> None:
        self._remove(self._pop_victims(pages))

    def _pop_victims(self, pages: int) -> list[Block]:
        """Take the next blocks to evict out of the queue, until they hold so many pages."""
        blocks = []
        while pages > 0:
            self._floor = min(self._unpinned)
            equals = self._unpinned[self._floor]
            while equals and pages > 0:
                block, _ = equals.popitem(last=False)
                blocks.append(block)
                pages -= len(block.pages)
            if not equals:
                del self._unpinned[self._floor]
        return blocks

    def _remove(self, blocks: list[Block]) -> None:
        free, groups, let_go = self._free, self.blocks, self.tree.let_go
        before = len(free)
        for block in blocks:
            del groups[block.group][block.node]
            free += block.pages
            let_go(block.node)
        self.cached -= len(free) - before
