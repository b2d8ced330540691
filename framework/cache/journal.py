"""Pages stored, removed and cleared, in the form that vLLM's outside routers read."""

from array import array

from msgspec import Struct

from framework.cache.radix import Node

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


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)


class Journal:
    def __init__(self) -> None:
        self._events: list[CacheEvent] = []

    def stored(self, node: Node, medium: str) -> None:
        parent, content = node.edge
        before = _number(parent.digest) if isinstance(parent, Node) else None
        tokens, last = array("q", content).tolist(), self._events[-1] if self._events else None
        if isinstance(last, BlockStored) and (last.block_hashes[-1], last.medium) == (
            before,
            medium,
        ):
            last.block_hashes.append(_number(node.digest))
            last.token_ids += tokens
            return
        hashes, adapter = [_number(node.digest)], node.adapter or None
        self._events.append(BlockStored(hashes, before, tokens, len(tokens), adapter, medium))

    def removed(self, digests: list[bytes], medium: str) -> None:
        if digests:
            self._events.append(BlockRemoved(list(map(_number, digests)), medium))

    def cleared(self) -> None:
        self._events.append(AllBlocksCleared())

    def take(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
