"""Full attention: a block for each page of tokens, kept as long as the request runs."""

from itertools import islice, takewhile

from framework.arithmetic import cdiv
from framework.cache.groups.base import CacheGroup
from framework.cache.pool import Block, Holds
from framework.cache.radix import Node
from framework.cache.table import NO_PAGE, PageTable


class FullGroup(CacheGroup):
    def longest_hit(self, path: list[Node], limit: int, holds: Holds) -> int:
        return len(list(takewhile(holds, islice(path, limit))))

    def first_needed(self, length: int) -> int:
        return 0

    def most_blocks(self, hit: int, positions: int, chunk: int) -> int:
        return cdiv(positions, self.page_size)

    def begin(self, table: PageTable, blocks: list[Block], matched: int, positions: int) -> None:
        """It takes pages for the whole prompt, which then cannot run out."""
        held = table.holdings[self.index]
        held.published, held.first = len(table.path), len(table.path) - len(blocks)
        held.shared = dict(enumerate(blocks, held.first))
        held.pages = [NO_PAGE] * (held.first * self.plan.pages)
        held.pages += [page for block in blocks for page in block.pages]
        held.pages += self._pool.take(self.shortfall(table, positions))
        self._grant(table, 0, held.pages.copy())

    def shortfall(self, table: PageTable, end: int) -> int:
        wanted = cdiv(end, self.page_size) * self.plan.pages
        return max(0, wanted - len(table.holdings[self.index].pages))

    def allocate(self, table: PageTable, start: int, end: int, spare: int) -> None:
        if count := self.shortfall(table, end):
            held, pages = table.holdings[self.index], self._pool.take(count)
            self._grant(table, len(held.pages) // self.plan.pages, pages)
            held.pages += pages

    def publish(self, table: PageTable, end: int) -> None:
        # Where the tree has a copy, ours stays private: pinning both would hold two blocks for
        # one, and a request as long as the pool could not finish.
        group, size, share = self.index, self.plan.pages, self._pool.share
        held, known, path = table.holdings[group], self._pool.blocks[group], table.path
        for at in range(max(held.published, held.first), len(path)):
            if (node := path[at]) not in known:
                held.shared[at] = share(group, node, held.pages[at * size : (at + 1) * size])
        held.published = len(path)

    def release(self, table: PageTable, length: int) -> None:
        held = table.holdings[self.index]
        self._give_up(table, len(held.pages) // self.plan.pages, length)

    def _give_up(self, table: PageTable, end: int, valid: int) -> None:
        """Release the blocks before `end`, last first. Those before `valid` stay cached."""
        held, size, pool = table.holdings[self.index], self.plan.pages, self._pool
        known, blocks = pool.blocks[self.index], []
        for at in range(end - 1, held.first - 1, -1):
            block = held.shared.pop(at, None)
            if block is None:
                pages = held.pages[at * size : (at + 1) * size]
                if at >= valid:
                    pool.free(pages)
                    continue
                if (block := known.get(table.path[at])) is None:
                    block = pool.share(self.index, table.path[at], pages)
                else:
                    pool.pin([block])
                    pool.free(pages)
            blocks.append(block)
        pool.unpin(blocks)
        held.first = end
