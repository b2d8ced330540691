"""A call's images, within its limits and off the event loop."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image

from framework.config import server
from framework.frontend.images.processing import open_image, prepare, tiling_of
from framework.frontend.images.sources import ImageSource, ProcessedImage, Vision

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 8
AT_ONCE = 4  # of one call, so that it cannot queue all its images ahead of another's


class ImageLoader:
    def __init__(self, vision: Vision, limits: server.Limits) -> None:
        self._vision, self._limits = vision, limits
        self._most_bytes = limits.image_bytes or server.IMAGE_BYTES
        threads = min(MOST_THREADS, max(1, len(os.sched_getaffinity(0)) // 2))
        self._decoders = ThreadPoolExecutor(threads, "images")

    async def load(
        self, prompts: Sequence[Sequence[ImageSource]], copies: Sequence[int]
    ) -> list[list[ProcessedImage]]:
        """Each prompt's images. `copies` has the number of sequences that each prompt runs as."""
        most = self._limits.images or server.IMAGES
        for sources in prompts:
            if len(sources) > most:
                problem = f"is one image too many: a prompt may have {most} (server.limits.images)"
                raise sources[most].refusal(problem)
        distinct: dict[Hashable, ImageSource] = {}
        uses: dict[Hashable, int] = {}
        for sources, count in zip(prompts, copies, strict=True):
            for source in sources:
                distinct.setdefault(key := _identity(source), source)
                uses[key] = uses.get(key, 0) + count
        local = await self._fetched(list(distinct.values()))
        opened = await asyncio.to_thread(self._open, local, list(uses.values()))
        vision, run = self._vision, asyncio.get_running_loop().run_in_executor
        images = await _each(
            lambda pair: run(self._decoders, prepare, *pair, vision.tower, vision.max_tokens),
            zip(local, opened, strict=True),
        )
        by_key = dict(zip(distinct, images, strict=True))
        return [[by_key[_identity(source)] for source in sources] for sources in prompts]

    def close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)

    async def _fetched(self, sources: list[ImageSource]) -> list[ImageSource]:
        if not any(source.is_remote for source in sources):
            return sources
        from framework.frontend.images.fetching import fetch  # aiohttp is slow to import

        seconds = self._limits.image_seconds or server.IMAGE_SECONDS
        most = room = self._limits.expanded_bytes or server.EXPANDED_BYTES

        async def local(source: ImageSource) -> ImageSource:
            nonlocal room
            if not source.is_remote:
                return source
            data = await fetch(source, self._vision.hosts, self._most_bytes, seconds)
            if (room := room - len(data)) < 0:
                problem = f"takes the call past {most} fetched bytes (server.limits.expanded_bytes)"
                raise source.refusal(problem)
            return source._replace(value=data)

        return await _each(local, sources)

    def _open(self, sources: list[ImageSource], uses: list[int]) -> list[Image.Image]:
        """Read the headers and check the limits, before any pixel is decoded."""
        vision, limits, opened = self._vision, self._limits, []
        most = room = limits.call_pixels or server.CALL_PIXELS
        for source, count in zip(sources, uses, strict=True):
            image = open_image(source, self._most_bytes, limits.image_pixels or server.IMAGE_PIXELS)
            tiles = tiling_of(source, image, vision.tower, vision.max_tokens).tiles
            room -= max(image.width * image.height, count * sum(t.height * t.width for t in tiles))
            if room < 0:
                problem = f"takes the call past {most} pixels (server.limits.call_pixels)"
                raise source.refusal(problem)
            opened.append(image)
        return opened


def _identity(source: ImageSource) -> Hashable:
    return source.value if isinstance(source.value, str | bytes) else id(source.value)


async def _each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """The results of `work`, in order. The first refusal cancels the rest."""
    turn = asyncio.Semaphore(AT_ONCE)

    async def one(item: T) -> R:
        async with turn:
            return await work(item)

    tasks = [asyncio.ensure_future(one(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
