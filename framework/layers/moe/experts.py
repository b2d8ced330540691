"""The experts' weights on one rank."""

from collections.abc import Iterable

import torch
from torch import Tensor

from framework.layers.context import Context
from framework.layers.mlp.spec import Mlp
from framework.layers.moe.spec import Moe
from framework.spec.tensors import Projection
from framework.weights.source import Source
from framework.weights.upload import batching
from partita_kernels.operands import Activations, Matrix


def _with_bias(matrix: Matrix, rows: int, device: torch.device) -> Matrix:
    slots = len(matrix.values)
    return matrix._replace(bias=torch.zeros(slots, rows, dtype=matrix.dtype, device=device))


def _load_bias(
    stack: Matrix, slot: int, row: int, source: Source, projection: Projection, rows: range
) -> None:
    if stack.bias is not None and source.has(name := f"{projection.name}.bias"):
        stored = source.vector(name, projection.outputs)
        stack.bias[slot, row : row + len(rows)].copy_(stored[rows.start : rows.stop])


class Experts:
    """Stacked slots. Each holds the channels `width` of an MLP, counted from an offset."""

    def __init__(
        self, spec: Moe, context: Context, slots: list[tuple[Mlp, int]], width: range
    ) -> None:
        self._spec, self.slots, self._width = spec, slots, width
        first = spec.expert(0)
        matrices = (first.gate_up, [first.down])
        self._formats = [context.format_of(each).held_for(context.moe) for each in matrices]
        self.backend = self._formats[0].experts(context.moe)
        count, place = (len(slots),), (context.dtype, context.device)
        halves = [width] * len(first.gate_up)
        self.gate_up = self._formats[0].allocate(count, halves, first.hidden, *place)
        self.down = self._formats[1].allocate(count, [range(first.hidden)], len(width), *place)
        if spec.bias:
            self.gate_up = _with_bias(self.gate_up, len(halves) * len(width), context.device)
            if width.start == 0:  # the ranks' outputs are summed, so only one adds it
                self.down = _with_bias(self.down, first.hidden, context.device)

    @property
    def nbytes(self) -> int:
        matrices = self.gate_up, self.down  # a format may not know of the biases that we add
        biases = sum(each.bias.nbytes for each in matrices if each.bias is not None)
        return biases + sum(each._replace(bias=None).nbytes for each in matrices)

    def load(self, source: Source, only: Iterable[int] | None = None) -> None:
        with batching():
            for slot in range(len(self.slots)) if only is None else only:
                self._load_slot(source, slot)

    def _load_slot(self, source: Source, slot: int) -> None:
        mlp, offset = self.slots[slot]
        hidden = range(self._spec.expert_inputs)
        inner = range(self._width.start + offset, self._width.stop + offset)
        gate_up = self.gate_up.expert(slot)
        for half, projection in enumerate(mlp.gate_up[:: -1 if self.backend.up_first else 1]):
            stored = source.matrix(projection, inner, hidden)
            self._formats[0].write(gate_up, half * len(inner), stored)
            _load_bias(self.gate_up, slot, half * len(inner), source, projection, inner)
        self._formats[1].write(self.down.expert(slot), 0, source.matrix(mlp.down, hidden, inner))
        _load_bias(self.down, slot, 0, source, mlp.down, hidden)

    def __call__(
        self, x: Activations, ids: Tensor, weights: Tensor, has_gaps: bool = False
    ) -> Tensor:
        matrices, activation = (self.gate_up, self.down), self._spec.activation
        return self.backend.run_experts(x, ids, weights, *matrices, activation, has_gaps)
