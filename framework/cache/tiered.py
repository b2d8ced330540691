"""A page pool with a host tier under it, or with routers outside that follow its changes."""

from itertools import islice

from framework.cache.host import HostPages
from framework.cache.journal import DEVICE, Journal
from framework.cache.pool import Block, Copies, Holds, PagePool
from framework.cache.radix import Node
from framework.planner.plan import CachePlan

LEAST_HITS = {"write_through": 1, "write_through_selective": 2}  # write_back waits for eviction


class TieredPool(PagePool):
    def __init__(self, total: int, plan: CachePlan) -> None:
        super().__init__(total, plan)
        self.journal = Journal() if plan.events else None
        self.host = HostPages(plan.host_pages, self.tree, self.journal)
        self.loaded_blocks = 0  # of the first group
        self._least_hits = LEAST_HITS.get(plan.write_policy)
        self._taken: list[int] = []

    def holds(self, group: int) -> Holds:
        on_device = self.blocks[group]
        return lambda node: node in on_device or (group, node) in self.host

    def take(self, count: int) -> list[int]:
        pages = super().take(count)
        if self.host.total:
            self._taken += pages
        return pages

    def share(self, group: int, node: Node, pages: list[int]) -> Block:
        if self.journal:
            self.journal.stored(group, node, DEVICE)
        return super().share(group, node, pages)

    def reserve(self, group: int, nodes: list[Node]) -> None:
        # Making room on the device may push other blocks to the host, which could evict these.
        super().reserve(group, nodes)
        for node in nodes:
            if node not in self.blocks[group]:
                self.host.reserve((group, node))

    def fetch(self, group: int, nodes: list[Node]) -> list[Block]:
        sizes = {n: self.host.reserve((group, n)) for n in nodes if n not in self.blocks[group]}
        taken = iter(self.take(sum(sizes.values())))
        for node, size in sizes.items():
            pages = list(islice(taken, size))
            self.host.load((group, node), pages)
            self.share(group, node, pages)
        self.loaded_blocks += len(sizes) * (group == 0)
        return super().fetch(group, nodes)

    def unpin(self, blocks: list[Block], lasting: bool = True) -> None:
        super().unpin(blocks)
        if self._least_hits and lasting:
            self.host.keep([block for block in blocks if block.hits >= self._least_hits])

    def take_transfers(self) -> tuple[Copies, Copies, list[int]]:
        taken, self._taken = self._taken, []
        return *self.host.take_copies(), taken

    def flush(self) -> None:
        super().flush()
        self.host.clear()
        if self.journal:
            self.journal.cleared()

    def _evict(self, pages: int) -> None:
        blocks = self._pop_victims(pages)
        if self._least_hits is None:
            self.host.keep(blocks)
        self._remove(blocks)

    def _remove(self, blocks: list[Block]) -> None:
        if self.journal:
            self.journal.removed([(block.group, block.node) for block in blocks], DEVICE)
        super()._remove(blocks)


def build_pool(total: int, plan: CachePlan) -> PagePool:
    return (TieredPool if plan.host_pages or plan.events else PagePool)(total, plan)
