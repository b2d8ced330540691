from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.layers.base import Composite, Parameter
from framework.layers.bidirectional.parts import AffineLayer, Table
from framework.layers.bidirectional.stack import angles_at
from framework.layers.bidirectional.tower import Grid, TowerLayer
from framework.layers.context import Context
from framework.layers.gemma_vit.spec import GemmaVit
from framework.spec.stack import Affine
from partita_kernels.packed_attention.reference import Packing, attend
from partita_kernels.rope.reference import rotate


class _Matrix(Composite):
    def __init__(self, spec: Affine, tower: GemmaVit, context: Context) -> None:
        self._matrix = AffineLayer([spec], context)
        bounds = [Table(each, context) for each in tower.bounds(spec)]
        self.parts, self._bounds = (self._matrix, *bounds), [each.values for each in bounds]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._matrix(x)
        return self._matrix(x.clamp(*self._bounds[:2])).clamp_(*self._bounds[2:])


class _Block(Composite):
    def __init__(self, spec: GemmaVit, layer: int, context: Context) -> None:
        self._spec = spec
        self._matrices = {k: _Matrix(v, spec, context) for k, v in spec.matrices(layer).items()}
        self._norms = {name: Table(each, context) for name, each in spec.norms(layer).items()}
        self.parts = (*self._matrices.values(), *self._norms.values())

    def __call__(self, residual: Tensor, packing: Packing, angles: Tensor) -> None:
        matrices, x = self._matrices, self._norm("input", residual)
        queries, keys, values = (
            self._norm(name, matrices[name](x).unflatten(1, (self._spec.heads, -1)))
            for name in "qkv"
        )
        attended = attend(_rotated(queries, angles), _rotated(keys, angles), values, packing, 1.0)
        residual += self._norm("post_attention", matrices["o"](attended.flatten(1)))
        x = self._norm("pre_feedforward", residual)
        inner = F.gelu(matrices["gate"](x), approximate="tanh").mul_(matrices["up"](x))
        residual += self._norm("post_feedforward", matrices["down"](inner))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight = self._norms[name].values if name in self._norms else None  # values have none
        return F.rms_norm(x, x.shape[-1:], weight, self._spec.eps)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """Each half of a head rotates on its own: the first by the column, the second by the row."""
    halves = heads.unflatten(2, (2, -1)).transpose(1, 2)
    rotated = rotate(halves.flatten(0, 1), angles, interleaved=False).to(heads.dtype)
    return rotated.view(halves.shape).transpose(1, 2).flatten(2)


class GemmaVitLayer(TowerLayer):
    def __init__(self, spec: GemmaVit, context: Context) -> None:
        super().__init__(spec, context)
        self._spec, self._positions = spec, Table(spec.position_table, context)
        self._first, self._last = (AffineLayer([end], context) for end in spec.ends)
        self._blocks = [_Block(spec, layer, context) for layer in range(spec.depth)]
        self._statistics = [Parameter(context, each) for each in spec.statistics]
        pairs = spec.head_dim // 4
        self._frequencies = spec.theta ** (-torch.arange(pairs, device=context.device) / pairs)
        self.parts = (self._positions, self._first, self._last, *self._blocks, *self._statistics)

    def embed(self, patches: Tensor, grid: Grid) -> Tensor:
        (rows, columns), (across, down) = grid, self._positions.values
        embedded = self._first(patches.permute(0, 2, 3, 1).flatten(1).sub(0.5).mul_(2))
        return embedded.add_(self.by_token(across[:columns] + down[:rows, None]))

    def encode(self, embedded: Tensor, grids: Sequence[Grid], packing: Packing) -> Tensor:
        spec = self._spec
        angles = angles_at(self.coordinates(grids).flip(1).view(-1, 1), self._frequencies)
        for block in self._blocks:
            block(embedded, packing, angles)
        # These values pass the range of float16.
        pooled = embedded.unflatten(0, (-1, spec.merge**2)).mean(1, dtype=torch.float32)
        pooled *= spec.hidden**0.5
        if self._statistics:
            bias, scale = (each.values for each in self._statistics)
            pooled = (pooled - bias) * scale
        return self._last(F.rms_norm(pooled, (spec.hidden,), None, spec.eps).to(embedded.dtype))
