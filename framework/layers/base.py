"""What the torch side of a layer is made of."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framework.layers.context import Batch, Caches, Context
from framework.spec.tensors import Vector
from framework.weights.loader import Loadable
from framework.weights.source import Source
from partita_kernels.operands import Activations, Encoding


class Composite:
    """Something whose weights are those of its parts."""

    parts: Sequence[Loadable]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def load(self, source: Source) -> None:
        for part in self.parts:
            part.load(source)


class Layer(Composite):
    """A block's branch. It is built as `Layer(spec, context)`, and lists its `parts`."""

    encoding: Encoding = "plain"  # the form in which it wants its input
    keep_plain = False  # and whether it also wants it unquantised
    row_wise = False  # whether a token's output depends on no other token
    moe: Any = None  # its `MoeLayer`

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """[tokens, partials, hidden]. Summed over partials and ranks, that is its output."""
        raise NotImplementedError

    def prefetch(self, tokens: int) -> None:
        """Called before the norm that makes its input."""

    def accept(self, drafted: Tensor, caches: Caches) -> None:
        """Advance the state by the last step's accepted tokens, which are listed as in `Work`."""

    def feeds(self, first: Any) -> None:
        """Ask for the input as the `Linear` that takes it wants it."""
        self.encoding, self.keep_plain = first.encoding, first.keep_plain


def input_for(linear: Any, x: Activations, encoding: Encoding) -> Activations:
    """`x` was quantised as `encoding` for another `Linear`, which may not suit this one."""
    return x if linear.encoding == encoding else Activations(x.operand("plain"))


class Parameter:
    """This rank's part of a `Vector`. A convolution's weight is held as [taps, channels]."""

    def __init__(self, context: Context, spec: Vector) -> None:
        self._spec, self._pieces = spec, spec.pieces(context.group.shard)
        size = sum(map(len, self._pieces))
        shape = (spec.held_taps, size) if spec.taps else spec.dims or (size,)
        self.values = torch.zeros(shape, dtype=torch.float32, device=context.device)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def load(self, source: Source) -> None:
        spec = self._spec
        if source.has(spec.name):
            whole = source.vector(spec.name, math.prod(spec.shape)).reshape(spec.size, -1)
            own = torch.cat([whole[piece.start : piece.stop] for piece in self._pieces])
            target = self.values[:: spec.dilation]
            target.copy_((own.T if spec.taps else own).reshape(target.shape))
