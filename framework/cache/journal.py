"""Pages stored, removed and cleared, in the form that vLLM's outside routers read."""

from array import array
from hashlib import blake2b

from msgspec import Struct

from framework.cache.radix import Namespace, Node

DEVICE, HOST = "GPU", "CPU"


class CacheEvent(Struct, array_like=True, tag=True):
    pass


class BlockStored(CacheEvent):
    """Consecutive pages of one prefix."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str


class BlockRemoved(CacheEvent):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(CacheEvent):
    pass


def _digest(before: bytes, content: bytes) -> bytes:
    return blake2b(before + content, digest_size=16).digest()


def _block_hash(node: Node) -> int:
    """A hash of the node's whole prefix, which depends on its content alone."""
    unnamed: list[Node] = []
    named: Node | Namespace = node
    while isinstance(named, Node) and not named.digest:
        unnamed.append(named)
        named = named.edge[0]
    digest = named.digest if isinstance(named, Node) else _digest(b"", repr(tuple(named)).encode())
    for each in reversed(unnamed):
        each.digest = digest = _digest(digest, each.edge[1])
        each.adapter = named.adapter
    return int.from_bytes(node.digest[:8], signed=True)


class Journal:
    """It follows the first cache group, since routers know of one kind of block."""

    def __init__(self) -> None:
        self._events: list[CacheEvent] = []

    def stored(self, group: int, node: Node, medium: str) -> None:
        if group:
            return
        parent, content = node.edge
        before = _block_hash(parent) if isinstance(parent, Node) else None
        tokens, last = array("q", content).tolist(), self._events[-1] if self._events else None
        if isinstance(last, BlockStored) and (
            last.block_hashes[-1] == before and last.medium == medium
        ):
            last.block_hashes.append(_block_hash(node))
            last.token_ids += tokens
            return
        hashes, adapter = [_block_hash(node)], node.adapter or None
        self._events.append(BlockStored(hashes, before, tokens, len(tokens), adapter, medium))

    def removed(self, blocks: list[tuple[int, Node]], medium: str) -> None:
        if hashes := [_block_hash(node) for group, node in blocks if not group]:
            self._events.append(BlockRemoved(hashes, medium))

    def cleared(self) -> None:
        self._events.append(AllBlocksCleared())

    def take(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
