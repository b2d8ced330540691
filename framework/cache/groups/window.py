"""Sliding windows: a request gives up the blocks behind its window as it goes.

They stay in the cache until they are evicted, and a hit needs only the window before its end.
"""

from framework.arithmetic import cdiv
from framework.cache.groups.full import FullGroup
from framework.cache.pool import Block, Holds
from framework.cache.radix import Node
from framework.cache.table import NO_PAGE, PageTable


class WindowGroup(FullGroup):
    def longest_hit(self, path: list[Node], limit: int, holds: Holds) -> int:
        length = found = limit  # the blocks from `found` to `length` are there
        while found > self.first_needed(length):
            found -= 1
            if not holds(path[found]):
                length = found
        return length

    def first_needed(self, length: int) -> int:
        return max(0, length * self.page_size - self.plan.window + 1) // self.page_size

    def most_blocks(self, hit: int, positions: int, chunk: int) -> int:
        remaining = cdiv(positions, self.page_size) - self.first_needed(hit)
        return min(remaining, self.plan.most_blocks(positions, chunk, self.page_size))

    def begin(self, table: PageTable, blocks: list[Block], matched: int, positions: int) -> None:
        """It takes its pages chunk by chunk."""
        super().begin(table, blocks, matched, 0)

    def trim(self, table: PageTable, computed: int) -> None:
        # Keep the window before the last page boundary, where a conversation's next turn would hit.
        held, size = table.holdings[self.index], self.plan.pages
        first, end = held.first, self.first_needed(computed // self.page_size)
        if end > first:
            self._give_up(table, end, len(table.path))
            held.pages[first * size : end * size] = blank = [NO_PAGE] * ((end - first) * size)
            self._grant(table, first, blank)
