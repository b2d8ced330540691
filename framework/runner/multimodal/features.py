"""Runs the tower for the images that a step holds, and puts its features in their tokens' places.

The tower runs outside the graphs. They only read what it left in buffers at fixed addresses.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.layers.decoder import Decoder
from framework.planner.plan import Plan
from framework.protocol import ImageSpan
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.hooks.base import Hook
from framework.runner.multimodal.feature_cache import FeatureCache
from framework.runner.transfer import to_device

Key = tuple[str, bytes]  # (cache salt, digest): without the salt, timing would reveal a hit


class _Piece(NamedTuple):
    """Some of an image's tokens in a step."""

    image: ImageSpan
    tokens: slice
    first: int  # their place in the batch


class ImageFeatures(Hook):
    def __init__(self, model: Decoder, buffers: Buffers, plan: Plan) -> None:
        spec, hidden = model.architecture.tower, buffers.hidden
        assert spec and model.tower and plan.images
        self._spec, self._tower = spec, model.tower
        self._tables, self._hidden = buffers.tables, hidden
        self.workspace_bytes = plan.images.workspace_bytes
        # A GEMM's sums depend on its number of rows.
        self._pass_tokens = 0 if plan.deterministic else plan.images.pass_tokens
        width = (1 + spec.deepstack) * hidden.shape[1]
        self._cache = FeatureCache(hidden.new_empty(plan.images.cache_tokens, width))
        self._deepstack = hidden.new_zeros(len(hidden), spec.deepstack, hidden.shape[1])
        self._written = 0  # rows of that, which the next step must find zeroed
        ends = [*model.architecture.layer_starts[1:], len(model.branches)][: spec.deepstack]
        model.additions = {end - 1: self._deepstack[:, at] for at, end in enumerate(ends)}

    def before_forward(self, flat: FlatStep) -> None:
        if self._written:
            self._deepstack[: self._written].zero_()
            self._written = 0
        if not self._tables.image_rows:
            return
        missing: dict[Key, list[_Piece]] = defaultdict(list)
        for key, piece in self._pieces(flat):
            if (features := self._cache.get(key, piece.tokens)) is None:
                missing[key].append(piece)
            else:
                self._place(features, piece.first)
        for keys in self._passes({key: pieces[0].image for key, pieces in missing.items()}):
            images = [missing[key][0].image for key in keys]
            encoded = self._tower(list(map(self._pixels, images)))
            for key, features in zip(keys, encoded.split([i.length for i in images]), strict=True):
                self._cache.put(key, features)
                for piece in missing[key]:
                    self._place(features[piece.tokens], piece.first)

    def precompile(self) -> None:
        tile = self._spec.tiling(1, 1, self._spec.least_tokens).tiles[0]
        self._tower([self._hidden.new_zeros(tile.height, tile.width, 3, dtype=torch.uint8)])

    def forget(self) -> None:
        self._cache.clear()

    def weights(self) -> Iterator[Tensor]:
        yield self._cache.slab

    @property
    def nbytes(self) -> int:
        return 0  # the plan counts the cache as workspace

    def _pieces(self, flat: FlatStep) -> Iterator[tuple[Key, _Piece]]:
        for row, start, count, first in self._tables.among_images(flat.sequences):
            request = self._tables.requests[row]
            for image in request.images:
                begin, end = max(start, image.offset), min(start + count, image.end)
                if begin < end:
                    tokens = slice(begin - image.offset, end - image.offset)
                    piece = _Piece(image, tokens, first + begin - start)
                    yield (request.cache_salt, image.digest), piece

    def _passes(self, images: dict[Key, ImageSpan]) -> list[list[Key]]:
        passes: list[list[Key]] = []
        room = 0
        for key, image in images.items():
            if image.length > room:
                passes.append([])
                room = self._pass_tokens
            passes[-1].append(key)
            room -= image.length
        return passes

    def _pixels(self, image: ImageSpan) -> Tensor:
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        return to_device(pixels.copy(), self._hidden.device, torch.uint8)

    def _place(self, features: Tensor, first: int) -> None:
        planes, end = features.unflatten(1, (-1, self._hidden.shape[1])), first + len(features)
        self._hidden[first:end] = planes[:, 0]
        if self._spec.deepstack:
            self._deepstack[first:end] = planes[:, 1:]
            self._written = max(self._written, end)
