"""Where each layer's cache lies in the pool's pages, which are all of one size.

The pool is one slab of [planes, pages, plane_bytes]. A group's block takes one page or several,
and each of the group's caches has a fixed place among their planes. A model with one kind of
layer gets a plane for each layer's keys and one for its values, and a page for a block.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from framework.architecture import Architecture, DraftSpec, Shard
from framework.arithmetic import cdiv, round_up
from framework.planner.plan import CacheGroupPlan, CachePlan, Plan
from framework.spec.caches import CacheSpec

ALIGNMENT = 16  # bytes; Triton compiles again for a pointer with less
# The share of a block that may stay empty, so that pages need not be smaller. A request holds few
# blocks of a window, however long it is.
MOST_WASTE = {"full": 0.04, "window": 0.2, "state": 0.04}

Caches = Mapping[str, CacheSpec]


class Piece(NamedTuple):
    """A cache's keys, its values, or up to a plane's worth of its state."""

    page: int  # within a block
    plane: int
    offset: int
    size: int


class Place(NamedTuple):
    spec: CacheSpec
    group: int
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class CacheLayout:
    planes: int
    plane_bytes: int
    places: dict[str, Place]

    @property
    def page_bytes(self) -> int:
        return self.planes * self.plane_bytes


def stage_caches(model: Architecture, draft: DraftSpec | None, shard: Shard) -> Caches:
    """The draft's come first, since it runs first and the host tier fills planes in order."""
    return {**(draft.caches(shard) if draft else {}), **model.caches(shard)}


def choose_groups(
    caches: Caches, cache: CachePlan, dtype: str, max_len: int
) -> tuple[CacheGroupPlan, ...]:
    """A group for each lifetime, with the largest pages that waste little in any of them."""
    own = [spec for spec in caches.values() if not spec.shared_with]
    windows = sorted({spec.window for spec in own if spec.window and spec.window < max_len})
    full = any(not spec.recurrent and spec.window not in windows for spec in own)
    groups = [CacheGroupPlan("full")] * (full or not own)
    groups += [CacheGroupPlan("window", window=window) for window in windows]
    groups += [CacheGroupPlan("state")] * any(spec.recurrent for spec in own)
    if len(groups) == 1:
        return (groups[0],)
    packer = _Packer(caches, groups, cache, dtype)

    def excess(planes: int) -> float:
        room = (pages * planes * packer.plane_bytes for pages in packer.pack(planes)[0])
        return sum(
            max(0.0, taken / needed - 1 - MOST_WASTE[group.kind])
            for group, taken, needed in zip(groups, room, packer.group_bytes, strict=True)
        )

    most = max(packer.least_planes, cdiv(packer.group_bytes[0], packer.plane_bytes))
    pages, _ = packer.pack(min(range(most, packer.least_planes - 1, -1), key=excess))
    return tuple(CacheGroupPlan(g.kind, n, g.window) for g, n in zip(groups, pages, strict=True))


def lay_out(plan: Plan, model: Architecture) -> CacheLayout:
    """For one stage's `model`: the fewest planes with which a block fits its group's pages."""
    draft = plan.speculation.draft(model) if plan.speculation else None
    caches = stage_caches(model, draft, Shard(0, plan.parallel.layer_ranks))
    groups = plan.cache.groups
    packer = _Packer(caches, list(groups), plan.cache, plan.dtype)
    sizes = zip(packer.group_bytes, groups, strict=True)
    planes = max(packer.least_planes, *(cdiv(n, g.pages * packer.plane_bytes) for n, g in sizes))
    while True:
        pages, places = packer.pack(planes)
        if all(taken <= group.pages for taken, group in zip(pages, groups, strict=True)):
            break
        planes += 1
    for name, spec in caches.items():
        if spec.shared_with:
            places[name] = places[spec.shared_with]._replace(spec=spec)
    return CacheLayout(planes, packer.plane_bytes, {name: places[name] for name in caches})


class _Packer:
    def __init__(
        self, caches: Caches, groups: list[CacheGroupPlan], cache: CachePlan, dtype: str
    ) -> None:
        self._caches = {name: spec for name, spec in caches.items() if not spec.shared_with}
        self._sizes = {
            name: spec.piece_bytes(cache.page_size, dtype, cache.fp8)
            for name, spec in self._caches.items()
        }
        self._members: list[list[str]] = [[] for _ in groups]
        keys = [(group.kind == "state", group.window) for group in groups]
        for name, spec in sorted(self._caches.items(), key=lambda each: -self._sizes[each[0]][0]):
            key = (spec.recurrent, spec.window or 0)
            self._members[keys.index(key if key in keys else (False, 0))].append(name)
        self.group_bytes = [sum(sum(self._sizes[n]) for n in names) for names in self._members]
        # Kernels step from page to page by a cache's own size, so each must divide a plane.
        paged = [self._sizes[name] for name, spec in self._caches.items() if not spec.recurrent]
        largest = max((sizes[0] for sizes in self._sizes.values()), default=1)
        self.plane_bytes = math.lcm(ALIGNMENT, *(sizes[0] for sizes in paged))
        if not paged:
            self.plane_bytes = round_up(largest, ALIGNMENT)
        self.least_planes = max(map(len, paged), default=1)

    def pack(self, planes: int) -> tuple[list[int], dict[str, Place]]:
        """The pages of each group's block, and each cache's place."""
        pages, places, page_bytes = [], {}, planes * self.plane_bytes
        for group, names in enumerate(self._members):
            used = 0
            for name in names:
                spec, sizes = self._caches[name], self._sizes[name]
                if spec.recurrent:
                    pieces = cdiv(sizes[0], self.plane_bytes)
                    sizes = [min(sizes[0], self.plane_bytes)] * pieces
                starts = self._starts(used, sizes)
                # Keys and values are found through one table, so they must share a page.
                if not spec.recurrent and starts[0] // page_bytes != starts[-1] // page_bytes:
                    starts = self._starts(round_up(used, page_bytes), sizes)
                used = starts[-1] + sizes[-1]
                found = (
                    Piece(at // page_bytes, *divmod(at % page_bytes, self.plane_bytes), sizes[0])
                    for at in starts
                )
                places[name] = Place(spec, group, tuple(found))
            pages.append(max(1, cdiv(used, page_bytes)))
        return pages, places

    def _starts(self, used: int, sizes: list[int]) -> list[int]:
        """No piece crosses from one plane into the next."""
        starts = []
        for size in sizes:
            start = round_up(used, ALIGNMENT)
            if start % self.plane_bytes + size > self.plane_bytes:
                start = round_up(start, self.plane_bytes)
            starts.append(start)
            used = start + size
        return starts
