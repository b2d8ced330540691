"""The prefix tree: one node a page, so nothing is ever split or merged."""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct

# Everything beyond the tokens that changes KV. Each namespace is a root of its own.
Namespace = tuple[str, ...]


# Nodes point only at their parents, so the garbage collector need not walk a large tree.
class Node(Struct, eq=False, gc=False):
    edge: tuple["Node | Namespace", bytes]  # the parent, and what this page holds
    page: int
    pins: int = 1


class RadixTree:
    """Whole pages by prefix. Requests pin paths from a root; the rest may be evicted."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Node | Namespace, bytes], Node] = {}
        # Least recently used first. A child always precedes its parent, so the first is a leaf.
        self._unpinned: OrderedDict[Node, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def evictable(self) -> int:
        return len(self._unpinned)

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
                del self._unpinned[node]
            node.pins += 1

    def unpin(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.pins -= 1
            if not node.pins:
                self._unpinned[node] = None

    def evict(self, count: int) -> list[int]:
        """Remove the least recently used leaves, one after another, and return their pages."""
        pages = []
        for _ in range(count):
            node, _ = self._unpinned.popitem(last=False)
            del self._nodes[node.edge]
            pages.append(node.page)
        return pages
