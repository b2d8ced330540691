"""The scheduler's one handle on the cache: every group, over one pool and one prefix tree."""

import pkgutil
from collections.abc import Iterator

from framework.cache.groups.base import CacheGroup
from framework.cache.groups.full import FullGroup
from framework.cache.groups.state import StateGroup
from framework.cache.groups.window import WindowGroup
from framework.cache.pool import Copies, Holds, PagePool
from framework.cache.radix import Node
from framework.cache.table import KEY_BYTES, Changes, Grant, Holding, PageTable
from framework.planner.plan import CachePlan

KINDS: dict[str, type[CacheGroup]] = {"full": FullGroup, "window": WindowGroup, "state": StateGroup}


class CacheManager:
    def __init__(self, plan: CachePlan, pool_tokens: int, chunk: int) -> None:
        """No step computes more than `chunk` tokens of a request."""
        self.plan, self.page_size, self._chunk = plan, plan.page_size, chunk
        build_pool = pkgutil.resolve_name(plan.target)
        self.pool: PagePool = build_pool(plan.pool_pages(pool_tokens), plan, **plan.options)
        self._changes = Changes()
        self.groups = [
            KINDS[group.kind](index, group, plan.page_size, self.pool, self._changes)
            for index, group in enumerate(plan.groups)
        ]
        self.longest = plan.longest(pool_tokens, chunk)  # positions of a request that runs alone
        # The pool's pages that one more page of tokens takes.
        self.growth = sum(group.pages for group in plan.groups if group.kind != "state")
        self.trims = any(group.kind == "window" for group in plan.groups)
        # A snapshot needs a node, so a reply's tokens must then be keyed as they come.
        self.keys_replies = plan.reuse_prefixes and plan.has_state

    def claim(self, table: PageTable, positions: int, reusable: int, spare: int) -> int | None:
        """Start an empty table on a prompt of `positions`, if that leaves `spare` pages.

        Returns how many positions came from the cache, at most `reusable`; None if it must wait.
        """
        pool, available = self.pool, self.pool.available - spare
        if available < table.awaited:
            return None
        path = pool.tree.match(table.namespace, self._contents(table, reusable))
        hit = self._longest_hit(path, [pool.holds(g.index) for g in self.groups]) if path else 0
        if hit < len(path) and any(group.expects(path[hit:]) for group in self.groups):
            return None
        reads = [path[group.first_needed(hit) : hit] for group in self.groups]
        needed = 0
        for group, nodes, known in zip(self.groups, reads, pool.blocks, strict=True):
            pinned = sum(1 for node in nodes if node in known and known[node].pins) if hit else 0
            needed += (group.most_blocks(hit, positions, self._chunk) - pinned) * group.plan.pages
        table.awaited = needed if available < needed else 0
        if table.awaited:
            return None

        table.path, table.holdings = path[:hit], [Holding() for _ in self.groups]
        if hit:
            path[hit - 1].holders += 1
            for index, nodes in enumerate(reads):
                pool.reserve(index, nodes)
        for group, nodes in zip(self.groups, reads, strict=True):
            group.begin(table, pool.fetch(group.index, nodes), len(path), positions)
        return hit * self.page_size

    def reach(self, table: PageTable, reusable: int) -> int:
        """How many positions an empty table would find on the device now."""
        path = self.pool.tree.match(table.namespace, self._contents(table, reusable))
        return self._longest_hit(path, [b.__contains__ for b in self.pool.blocks]) * self.page_size

    def trim(self, table: PageTable, computed: int) -> None:
        """Give up what no position from `computed` on will read."""
        for group in self.groups:
            group.trim(table, computed)

    def schedule_chunk(self, table: PageTable, start: int, end: int) -> int:
        """Get ready for a prompt's next chunk. Returns its end: `start`, if pages are short."""
        if self.trims:
            self.trim(table, start)
        for group in self.groups:
            end = group.chunk_end(table, start, end)
        if sum(group.shortfall(table, end) for group in self.groups) > self.pool.available:
            return start
        for group in self.groups:
            group.allocate(table, start, end, 0)
        # Shared before they are written, so that requests which arrive together compute them once.
        self._publish(table, end)
        return end

    def grow(self, table: PageTable, start: int, end: int, spare: int) -> None:
        """Give a reply its next page of tokens. `growth` pages beyond `spare` must be available."""
        if self.keys_replies and table.keyed_positions >= start:
            self._publish(table, start)
        for group in self.groups:
            group.allocate(table, start, end, spare)

    def release(self, table: PageTable, positions: int) -> None:
        """Empty the table. What it holds of the first `positions` stays in the cache."""
        self.pool.tree.extend(table.namespace, table.path, self._contents(table, positions))
        valid = min(len(table.path), positions // self.page_size)
        for group in reversed(self.groups):
            group.release(table, valid)
        if table.path:
            self.pool.tree.let_go(table.path[-1])
        self._changes.grants.pop(table.row, None)
        table.path, table.holdings = [], []

    def take_grants(self) -> list[Grant]:
        grants = [grant for own in self._changes.grants.values() for grant in own]
        self._changes.grants.clear()
        return grants

    def take_copies(self) -> tuple[Copies, Copies]:
        """Snapshots and restores. Take the pool's transfers first: a store must follow these."""
        changes = self._changes
        copies, pinned = (changes.snapshots, changes.restores), changes.pinned
        changes.snapshots, changes.restores, changes.pinned = [], [], []
        for block, lasting in pinned:
            self.pool.unpin([block], lasting)
        return copies

    def _longest_hit(self, path: list[Node], holds: list[Holds]) -> int:
        """A hit must suit every group, and shortening it for one may not suit another."""
        length, agreed, at = len(path), 0, 0
        while length and agreed < len(holds):
            found = self.groups[at].longest_hit(path, length, holds[at])
            length, agreed, at = found, 1 + agreed * (found == length), (at + 1) % len(holds)
        return length

    def _publish(self, table: PageTable, end: int) -> None:
        self.pool.tree.extend(table.namespace, table.path, self._contents(table, end))
        for group in self.groups:
            group.publish(table, end)

    def _contents(self, table: PageTable, positions: int) -> Iterator[bytes]:
        """The keys of the whole pages that follow the table's path, up to `positions`."""
        width, keys = self.page_size * KEY_BYTES, table.keys
        pages = positions // self.page_size if self.plan.reuse_prefixes else 0
        return (
            keys[at : at + width] for at in range(len(table.path) * width, pages * width, width)
        )
