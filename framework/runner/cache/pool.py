"""The pool's memory, and each cache's view of it."""

import torch
from torch import Tensor

from framework.planner.cache_layout import CacheLayout, Place
from framework.planner.plan import Plan
from framework.runner.tables import TableKey
from framework.scheduler.step import PADDING_PAGE
from framework.spec.caches import Paged


class DevicePool:
    """The padding page, then the scheduler's pages, then a page of zeros if a group needs one."""

    def __init__(self, layout: CacheLayout, plan: Plan, device: torch.device) -> None:
        self.layout, self._device, self._page_size = layout, device, plan.cache.page_size
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self._kv_dtype = torch.float8_e4m3fn if plan.cache.fp8 else self.dtype
        self.spare_pages = 1 + any(group.kind != "full" for group in plan.cache.groups)
        self.table_keys = {name: self._table_key(place) for name, place in layout.places.items()}
        self.allocate(0)

    def allocate(self, pages: int) -> None:
        """The old contents are lost, and graphs must be captured again."""
        layout = self.layout
        shape = (layout.planes, pages + self.spare_pages, layout.plane_bytes)
        self.slab = torch.empty(shape, dtype=torch.uint8, device=self._device)
        self.pages, self.blank_page = pages, pages + 1
        self.slab[:, PADDING_PAGE] = 0
        self.slab[:, self.blank_page :] = 0
        self.planes = {
            name: self._views(place.spec, place)
            for name, place in layout.places.items()
            if isinstance(place.spec, Paged)
        }

    @property
    def words(self) -> Tensor:
        """The slab in int32, as the kernel that copies pages takes it."""
        return self.slab.view(torch.int32)

    def _table_key(self, place: Place) -> TableKey:
        if place.spec.recurrent:
            return TableKey(place.group)
        piece = place.pieces[0]
        return TableKey(place.group, piece.page, self.layout.plane_bytes // piece.size)

    def _views(self, spec: Paged, place: Place) -> tuple[Tensor, ...]:
        """Each is [pages, kv_heads, page_size, width]. The pool's page p is its page p * scale."""
        length = (self.slab.shape[1] - 1) * self.layout.plane_bytes + place.pieces[0].size
        return tuple(
            self.slab[piece.plane]
            .view(-1)[piece.offset : piece.offset + length]
            .view(self._kv_dtype)
            .view(-1, spec.kv_heads, spec.lines(self._page_size), spec.width)
            for piece in place.pieces
        )
