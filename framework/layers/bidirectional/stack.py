"""The torch side of a `Stack`, over sequences that are packed with no padding."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from framework.layers.base import Composite
from framework.layers.bidirectional.parts import NONLINEARITIES, AffineLayer, LayerNormLayer
from framework.layers.context import Context
from framework.spec.stack import FeedForward, SelfAttention, Stack
from partita_kernels.packed_attention.reference import Packing
from partita_kernels.rope.reference import rotate

ROTATED_AT_ONCE = 8192  # tokens; it bounds the float32 copies


def angles_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    """[tokens, 2, axes * pairs], from positions [tokens, axes]: cos, then sin."""
    radians = (positions[:, :, None].float() * frequencies).flatten(1)
    return torch.stack((radians.cos(), radians.sin()), dim=1)


class _Attention(Composite):
    def __init__(self, spec: SelfAttention, context: Context) -> None:
        self._spec, self._kernels = spec, context.ops.module("packed_attention")
        self._qkv = AffineLayer(spec.qkv, context)
        self._output = AffineLayer([spec.output], context)
        self.parts = (self._qkv, self._output)

    def __call__(self, x: Tensor, packing: Packing, angles: Sequence[Tensor]) -> Tensor:
        spec = self._spec
        heads = self._qkv(x).unflatten(1, (3 * spec.heads, -1))
        if spec.rope is not None:
            rotated = heads[:, : 2 * spec.heads].split(ROTATED_AT_ONCE)
            for rows, own in zip(rotated, angles[spec.rope].split(ROTATED_AT_ONCE), strict=True):
                rows.copy_(rotate(rows, own, interleaved=False))
        queries, keys, values = heads.chunk(3, dim=1)
        scale = heads.shape[2] ** -0.5
        attended = self._kernels.attend(queries, keys, values, packing, scale, spec.reach)
        return self._output(attended.flatten(1))


class _FeedForward(Composite):
    def __init__(self, spec: FeedForward, context: Context) -> None:
        self._up, self._down = (AffineLayer([each], context) for each in (spec.up, spec.down))
        self.parts, self._gate = (self._up, self._down), spec.gate

    def __call__(self, x: Tensor, packing: Packing, angles: Sequence[Tensor]) -> Tensor:
        inner = self._up(x)
        if self._gate:
            gate, inner = inner.chunk(2, dim=1)
            inner = NONLINEARITIES[self._gate](gate).mul_(inner)
        return self._down(inner)


class StackLayer(Composite):
    def __init__(self, spec: Stack, context: Context) -> None:
        self._spec = spec
        norms = (*(each.norm for each in spec.sublayers), spec.final_norm)
        self._norms = [LayerNormLayer(norm, context) for norm in norms]
        self._branches = [
            _Attention(each.branch, context)
            if isinstance(each.branch, SelfAttention)
            else _FeedForward(each.branch, context)
            for each in spec.sublayers
        ]
        self._last_attention = max(
            index for index, each in enumerate(self._branches) if isinstance(each, _Attention)
        )
        self.parts = (*self._norms, *self._branches)

    def __call__(
        self,
        residual: Tensor,
        packing: Packing,
        angles: Sequence[Tensor] = (),
        taps: Collection[int] = (),
        rows: Tensor | None = None,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The final states, and the residual after each count of sublayers among `taps`.

        With `rows`, only those tokens go on after the last attention.
        """
        branch, tapped = None, {}
        for index, sublayer in enumerate(self._spec.sublayers):
            x = self._norms[index](residual, branch, keep_sum=not sublayer.post_norm)
            residual = x if sublayer.post_norm else residual
            branch = self._branches[index](x, packing, angles)
            if index + 1 in taps:
                tapped[index + 1] = residual + branch
            if rows is not None and index == self._last_attention:
                residual, branch = residual.index_select(0, rows), branch.index_select(0, rows)
        return self._norms[-1](residual, branch), tapped
