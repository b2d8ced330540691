"""What the cache manager asks of each group. Lengths are in blocks, and positions in tokens."""

from abc import ABC, abstractmethod

from framework.cache.pool import Block, Holds, PagePool
from framework.cache.radix import Node
from framework.cache.table import Changes, PageTable
from framework.planner.plan import CacheGroupPlan


class CacheGroup(ABC):
    def __init__(
        self, index: int, plan: CacheGroupPlan, page_size: int, pool: PagePool, changes: Changes
    ) -> None:
        self.index, self.plan, self.page_size = index, plan, page_size
        self._pool, self._changes = pool, changes

    @abstractmethod
    def longest_hit(self, path: list[Node], limit: int, holds: Holds) -> int:
        """The longest start of `path`, at most `limit`, from which this group could resume."""

    @abstractmethod
    def first_needed(self, length: int) -> int:
        """The first block that a request still reads when it resumes after `length` blocks."""

    @abstractmethod
    def most_blocks(self, hit: int, positions: int, chunk: int) -> int:
        """The most that it holds at once for a prompt, the hit's included."""

    @abstractmethod
    def begin(self, table: PageTable, blocks: list[Block], matched: int, positions: int) -> None:
        """Start a request with the pinned blocks of its hit, which ends where its path does.
        The tree knows `matched` of its blocks."""

    @abstractmethod
    def release(self, table: PageTable, length: int) -> None:
        """Give everything back. The first `length` blocks are valid, and may stay cached."""

    def expects(self, nodes: list[Node]) -> bool:
        """Whether the next step will bring a block at one of these."""
        return False

    def chunk_end(self, table: PageTable, start: int, end: int) -> int:
        return end

    def shortfall(self, table: PageTable, end: int) -> int:
        """The pages that `allocate` must have."""
        return 0

    def allocate(self, table: PageTable, start: int, end: int, spare: int) -> None:  # noqa: B027
        """Get ready for these positions. Optional blocks must leave `spare` pages available."""

    def trim(self, table: PageTable, computed: int) -> None:  # noqa: B027
        """Give up what no position from `computed` on will read."""

    def publish(self, table: PageTable, end: int) -> None:  # noqa: B027
        """Share what the steps so far write, along the table's path."""

    def _grant(self, table: PageTable, first: int, pages: list[int]) -> None:
        self._changes.grants.setdefault(table.row, []).append((table.row, self.index, first, pages))
