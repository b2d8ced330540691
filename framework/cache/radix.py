"""The prefix tree: one node a page, so nothing is ever split or merged."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

MOST_HITS = 16  # under lfu, further uses protect a page no longer


class Namespace(NamedTuple):
    """Everything beyond the tokens that changes KV. Each is a root of its own."""

    salt: str = ""
    adapter: int = 0
    weights: int = 0  # how often they have changed


# Nodes point only at their parents, so the garbage collector need not walk a large tree.
class Node(Struct, eq=False, gc=False):
    edge: tuple["Node | Namespace", bytes]  # the parent, and what this page holds
    page: int
    pins: int = 1
    hits: int = 1  # requests that have used it; never more than its parent's
    worth: int = 0  # while it is not pinned
    # Set by a pool that names its pages to a host tier or to routers.
    digest: bytes = b""  # of the whole prefix
    adapter: int = 0


class RadixTree:
    """Whole pages by prefix. Requests pin paths from a root; the rest may be evicted."""

    def __init__(self, by_frequency: bool = False) -> None:
        self._nodes: dict[tuple[Node | Namespace, bytes], Node] = {}
        # By worth, then least recently used first. A child precedes its parent in that order.
        self._unpinned: defaultdict[int, OrderedDict[Node, None]] = defaultdict(OrderedDict)
        self._by_frequency = by_frequency
        self._floor = 0  # the last evicted worth: it rises, so old favourites leave in the end
        self.evictable = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def child(self, parent: Node | Namespace, content: bytes) -> Node | None:
        return self._nodes.get((parent, content))

    def match(self, namespace: Namespace, contents: Iterable[bytes]) -> list[Node]:
        """The longest path that holds these pages' contents. It is not pinned."""
        path = []
        parent: Node | Namespace = namespace
        for content in contents:
            node = self._nodes.get((parent, content))
            if node is None:
                break
            path.append(node)
            parent = node
        return path

    def insert(self, parent: Node | Namespace, content: bytes, page: int) -> Node:
        """Add a pinned leaf under a pinned parent that has no such child."""
        node = Node((parent, content), page)
        self._nodes[node.edge] = node
        return node

    def pin(self, path: list[Node]) -> None:
        for node in path:
            if not node.pins:
                del self._unpinned[node.worth][node]
                self.evictable -= 1
            node.pins += 1
            node.hits += 1

    def unpin(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.pins -= 1
            if not node.pins:
                if self._by_frequency:
                    node.worth = self._floor + min(node.hits, MOST_HITS)
                self._unpinned[node.worth][node] = None
                self.evictable += 1

    def evict(self, count: int) -> list[Node]:
        """Remove the leaves that are worth least, one after another."""
        evicted: list[Node] = []
        while len(evicted) < count:
            self._floor = min(self._unpinned)
            equals = self._unpinned[self._floor]
            for _ in range(min(len(equals), count - len(evicted))):
                node, _ = equals.popitem(last=False)
                del self._nodes[node.edge]
                evicted.append(node)
            if not equals:
                del self._unpinned[self._floor]
        self.evictable -= count
        return evicted
