"""What the torch sides of all vision towers share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from framework.layers.base import Composite
from framework.layers.context import Context
from framework.spec.tower import Tower
from partita_kernels.packed_attention.reference import Packing

Grid = tuple[int, int]  # a tile's rows and columns of patches


class TowerLayer(Composite):
    """Patches lie token by token, so that those which merge into one are neighbours."""

    def __init__(self, spec: Tower, context: Context) -> None:
        self._tower, self._dtype, self._device = spec, context.dtype, context.device
        self._mean, self._std = torch.tensor([spec.pixels.mean, spec.pixels.std]).to(self._device)

    def __call__(self, tiles: Sequence[Tensor]) -> Tensor:
        """[tokens, (1 + deepstack) * the decoder's width], from bytes [height, width, 3] each."""
        patch = self._tower.patch
        grids = [(tile.shape[0] // patch, tile.shape[1] // patch) for tile in tiles]
        embedded = torch.cat(
            [self.embed(self.patches(t), g) for t, g in zip(tiles, grids, strict=True)]
        )
        packing = Packing.of([rows * columns for rows, columns in grids], self._device)
        return self.encode(embedded, grids, packing)

    def embed(self, patches: Tensor, grid: Grid) -> Tensor:
        """The first residual of one tile."""
        raise NotImplementedError

    def encode(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        raise NotImplementedError

    def patches(self, tile: Tensor) -> Tensor:
        """[patches, 3, patch, patch], normalised."""
        patch = self._tower.patch
        squares = tile.unflatten(1, (-1, patch)).unflatten(0, (-1, patch)).permute(0, 2, 1, 3, 4)
        values = self.by_token(squares).float().mul_(self._tower.pixels.scale)
        return values.sub_(self._mean).div_(self._std).to(self._dtype).permute(0, 3, 1, 2)

    def by_token(self, grid: Tensor) -> Tensor:
        """[patches, ...] from [rows, columns, ...]."""
        merge = self._tower.merge
        blocks = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return blocks.transpose(1, 2).flatten(0, 3)

    def coordinates(self, grids: Sequence[Grid]) -> Tensor:
        """[patches, 2]: each one's row and column."""
        found = []
        for grid in grids:
            axes = [torch.arange(size, device=self._device) for size in grid]
            found.append(self.by_token(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=2)))
        return torch.cat(found)
