"""What one request holds of the cache, and what the ranks must hear of it."""

from array import array
from dataclasses import dataclass, field

from framework.cache.pool import Block, Copies
from framework.cache.radix import Namespace, Node

KEY_BYTES = 8
NO_PAGE = -1  # the ranks read it as a page of zeros

Grant = tuple[int, int, int, list[int]]  # (row, group, first block, the pages of each block)


@dataclass(slots=True, eq=False)
class Holding:
    """A request's part of one cache group."""

    pages: list[int] = field(default_factory=list)  # block after block
    shared: dict[int, Block] = field(default_factory=dict)  # by position; they are pinned
    first: int = 0  # the blocks before this one have been given up
    published: int = 0  # and those before this one have been offered to the tree
    # For a recurrent state.
    stops: list[int] = field(default_factory=list)  # its prompt's snapshots follow so many blocks
    reply_from: int = 0  # the position at which its reply begins
    latest: Block | None = None  # its reply's latest snapshot


@dataclass(slots=True, eq=False)
class PageTable:
    namespace: Namespace
    keys: bytes = b""  # one integer a position, packed so that a page's key is a slice
    row: int = 0  # of the device's tables
    path: list[Node] = field(default_factory=list)  # its leading pages of tokens, in the tree
    holdings: list[Holding] = field(default_factory=list)  # by group
    # Pages that the last refused claim needed. Until that many exist, no lookup is repeated.
    awaited: int = 0

    @property
    def keyed_positions(self) -> int:
        return len(self.keys) // KEY_BYTES

    def add_keys(self, keys: list[int]) -> None:
        self.keys += array("Q", keys).tobytes()  # unsigned, which packs twice as fast

    def add_hashes(self, hashes: list[int]) -> None:
        """For positions that are not tokens. Negative, so that none has the key of a token."""
        self.keys += array("q", [~value for value in hashes]).tobytes()


@dataclass(slots=True)
class Changes:
    """For the next step to carry out before its forward pass."""

    grants: dict[int, list[Grant]] = field(default_factory=dict)  # by row
    snapshots: Copies = field(default_factory=list)
    restores: Copies = field(default_factory=list)  # after the snapshots
    # Blocks that stay pinned until those copies are sent, each with `lasting` for its unpinning.
    pinned: list[tuple[Block, bool]] = field(default_factory=list)
