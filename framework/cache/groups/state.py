"""Recurrent state: one live block for each request, and snapshots of it at some page boundaries.

A state cannot be rewound, so a hit ends at a snapshot. Snapshots are taken in three places: at a
prompt's last boundary, where a prompt branches off a cached path, and at a reply's latest boundary.
Each is copied just before the step that goes on from there, so it never holds a token that the host
has not seen.
"""

from framework.cache.groups.base import CacheGroup
from framework.cache.pool import Block, Holds, PagePool
from framework.cache.radix import Node
from framework.cache.table import NO_PAGE, Changes, PageTable
from framework.planner.plan import CacheGroupPlan

# The pages that a snapshot must save. Stopping for it costs a prompt one more step.
LEAST_SAVED = 3


class StateGroup(CacheGroup):
    def __init__(
        self, index: int, plan: CacheGroupPlan, page_size: int, pool: PagePool, changes: Changes
    ) -> None:
        super().__init__(index, plan, page_size, pool, changes)
        self._due: dict[PageTable, Node] = {}  # prompts that have halted for a snapshot

    def longest_hit(self, path: list[Node], limit: int, holds: Holds) -> int:
        return next((length for length in range(limit, 0, -1) if holds(path[length - 1])), 0)

    def first_needed(self, length: int) -> int:
        return max(0, length - 1)

    def most_blocks(self, hit: int, positions: int, chunk: int) -> int:
        return 1 + (hit > 0)

    def expects(self, nodes: list[Node]) -> bool:
        return bool(self._due) and not set(self._due.values()).isdisjoint(nodes)

    def begin(self, table: PageTable, blocks: list[Block], matched: int, positions: int) -> None:
        held, hit = table.holdings[self.index], len(table.path)
        held.pages = self._pool.take(self.plan.pages)
        origin = blocks[0].pages if blocks else [NO_PAGE] * self.plan.pages
        self._changes.restores += zip(origin, held.pages, strict=True)
        self._changes.pinned += [(block, True) for block in blocks]
        self._grant(table, 0, held.pages)
        last = (min(positions, table.keyed_positions) - 1) // self.page_size
        stops = {matched, last} if last - max(hit, matched) >= LEAST_SAVED else {matched}
        held.stops, held.reply_from = sorted(at for at in stops if at > hit), positions

    def chunk_end(self, table: PageTable, start: int, end: int) -> int:
        stops = (at * self.page_size for at in table.holdings[self.index].stops)
        return min(end, next((stop for stop in stops if stop > start), end))

    def publish(self, table: PageTable, end: int) -> None:
        if end % self.page_size == 0 and end // self.page_size in table.holdings[self.index].stops:
            self._due[table] = table.path[-1]

    def allocate(self, table: PageTable, start: int, end: int, spare: int) -> None:
        held, pool = table.holdings[self.index], self._pool
        of_prompt = self._due.pop(table, None) is not None
        of_reply = start >= held.reply_from and start == len(table.path) * self.page_size
        if not (of_prompt or of_reply) or table.path[-1] in pool.blocks[self.index]:
            return
        if (earlier := self._cached(held.latest)) and earlier.hits == 1 and not earlier.pins:
            pool.discard(earlier)  # or a long reply would fill the cache
        if pool.available >= self.plan.pages + spare:
            block = pool.share(self.index, table.path[-1], pool.take(self.plan.pages))
            self._changes.snapshots += zip(held.pages, block.pages, strict=True)
            self._changes.pinned.append((block, of_prompt))
            held.latest = None if of_prompt else block

    def release(self, table: PageTable, length: int) -> None:
        held = table.holdings[self.index]
        self._due.pop(table, None)
        self._pool.free(held.pages)
        if latest := self._cached(held.latest):  # it is as recent as the reply's other blocks
            self._pool.pin([latest])
            self._pool.unpin([latest])

    def _cached(self, block: Block | None) -> Block | None:
        return block if block and self._pool.blocks[self.index].get(block.node) is block else None
