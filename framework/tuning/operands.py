"""Made-up operands on which to run and check any tiles. `packed.py` has the weight-only ones."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from partita_kernels.activation_quant.reference import quantize, to_codes
from partita_kernels.check import row_error
from partita_kernels.gemm import fused, reference
from partita_kernels.gemm.grouping import group_pairs
from partita_kernels.gemm.tile import Tiles
from partita_kernels.moe.fused import _experts, expert_matmul
from partita_kernels.norm.fused import add_norm
from partita_kernels.operands import (
    CODE_LIMITS,
    Activations,
    Matrix,
)
from partita_kernels.routing.reference import NO_EXPERT

if TYPE_CHECKING:
    from framework.tuning.gemms import Gemm

ACTIVATION = "silu"
MOST_CALLS = 64
CHECKED_EXPERTS = 12  # and the last one
# Of a row's norm. Both sides multiply the same codes, so only the result's rounding differs.
TOLERANCE = 0.02

# Triton's cache key for a kernel depends on which of its helpers were hashed before it. Workers
# and parent must agree, so both hash in this order, which is also a model's.
for kernel in (fused._dense, _experts):
    hash(kernel)


class Weights(ABC):
    """Enough copies of a GEMM's random weights that `cold_bytes` pass before one is read again."""

    def __init__(self, gemm: "Gemm", device: torch.device, cold_bytes: int) -> None:
        self.gemm, self.device, self.cold_bytes = gemm, device, cold_bytes

    @abstractmethod
    def operands(self, tokens: int) -> "Operands": ...


class Operands(ABC):
    """Inputs for `calls` runs in a row, each of which meets weights that are not in L2."""

    calls: int

    def __init__(self, weights: Weights, tokens: int) -> None:
        self._gemm, self._device, self._tokens = weights.gemm, weights.device, tokens
        self._real = weights.device.type != "meta"

    @abstractmethod
    def run(self, tiles: Tiles, call: int = 0) -> Tensor: ...

    @abstractmethod
    def is_right(self, tiles: Tiles) -> bool: ...

    def _random_routing(self) -> Tensor:
        gemm, shape, device = self._gemm, self._gemm.shape, self._device
        ids = torch.empty(self._tokens, shape.choices, dtype=torch.int32, device=device)
        if self._real:
            own, top = shape.experts - gemm.shared, shape.choices - gemm.shared
            sampled = torch.rand(self._tokens, gemm.routed, device=device).topk(top).indices
            ids[:, :top] = sampled.masked_fill(sampled >= own, NO_EXPERT)
            ids[:, top:] = torch.arange(own, shape.experts, device=device)
        return ids


class UnpackedWeights(Weights):
    def __init__(self, gemm: "Gemm", device: torch.device, cold_bytes: int) -> None:
        super().__init__(gemm, device, cold_bytes)
        first = gemm.matrix(device)
        if device.type != "meta":
            _randomize(first)
        more = min(MOST_CALLS - 1, cold_bytes // first.values.nbytes)
        self.copies = [first, *(first._replace(values=first.values.clone()) for _ in range(more))]

    def operands(self, tokens: int) -> Operands:
        return _UnpackedOperands(self, tokens)


def _randomize(weight: Matrix) -> None:
    """Bell-shaped values, as trained weights have: a GPU's clock depends on the bits it moves."""
    inputs, spread = weight.values.shape[-1], CODE_LIMITS.get(weight.encoding, 4.0) / 4
    for rows in weight.values.view(-1, inputs).split(max(1, (32 << 20) // inputs)):
        values = torch.randn(rows.shape, device=rows.device)
        plain = weight.scales is None
        rows.copy_(values * inputs**-0.5 if plain else to_codes(values * spread, weight.encoding))
    if weight.scales is not None:
        weight.scales.uniform_(0.5, 1.5).mul_(inputs**-0.5 / spread)


class _UnpackedOperands(Operands):
    def __init__(self, weights: UnpackedWeights, tokens: int) -> None:
        super().__init__(weights, tokens)
        self._copies = weights.copies
        shape, first = self._gemm.shape, weights.copies[0]
        pairs = tokens * max(1, shape.choices)
        rows = pairs if shape.role == "experts_down" else tokens
        x = first.values.new_empty(rows, shape.inputs, dtype=first.dtype)
        if self._real:
            self._x = quantize(x.normal_(), first.encoding)
            self._x = self._x if first.scales is None else self._x._replace(plain=None)
        else:
            self._x = Activations.empty(x, first.dtype, first.encoding, keep_plain=False)
        met = min(1.0, pairs / self._gemm.routed) if shape.experts else 1.0
        moved = int(first.values.nbytes * met) + 2 * pairs * shape.outputs
        self.calls = min(MOST_CALLS, weights.cold_bytes // moved + 2) if self._real else 1
        if shape.experts:
            self._groupings = [
                group_pairs(self._random_routing(), shape.experts) for _ in range(self.calls)
            ]
            self._gains = x.new_empty(tokens, shape.choices, dtype=torch.float32)
        else:
            self._gains = x.new_empty(shape.outputs)
            self._residual = x.new_zeros(tokens, shape.outputs) if shape.role == "terms" else None
        if self._real:
            self._gains.uniform_(0.5, 1.5)

    def run(self, tiles: Tiles, call: int = 0) -> Tensor:
        shape, copies = self._gemm.shape, self._copies
        weight, activation = copies[call % len(copies)], ACTIVATION if shape.gated else None
        if shape.experts:
            gains = None if shape.gated else self._gains
            return expert_matmul(self._x, weight, self._groupings[call], tiles, activation, gains)
        partials = fused.matmul(self._x, weight, None, tiles, activation)
        if shape.role == "terms":  # more splits make more work for the norm that adds them up
            add_norm(partials, self._residual, self._gains, 1e-6)
        return partials

    def is_right(self, tiles: Tiles) -> bool:
        self.run(tiles).fill_(torch.nan)  # or memory that is reused could hold the right result
        found = self.run(tiles)
        if self._gemm.shape.experts:
            rows, expected = self._expected_of_experts()
            return not len(rows) or row_error(found[rows], expected) <= TOLERANCE
        expected = self._reference(self._x, self._copies[0])
        return row_error(found.float().sum(1), expected) <= TOLERANCE

    def _reference(self, x: Activations, weight: Matrix) -> Tensor:
        y = reference.linear_partials(x, weight, precise=True)[:, 0]
        return reference.gated(y, ACTIVATION) if self._gemm.shape.gated else y

    def _expected_of_experts(self) -> tuple[Tensor, Tensor]:
        """Rows of the result and their values, for an even sample of the experts."""
        shape, grouping = self._gemm.shape, self._groupings[0]
        experts, pairs = grouping.ids.flatten().sort(stable=True)
        experts, pairs = experts[experts != NO_EXPERT], pairs[experts != NO_EXPERT]
        in_order = torch.arange(len(pairs), device=pairs.device)
        between = pairs if grouping.counts is None else in_order
        sources, targets = (pairs // shape.choices, between) if shape.gated else (between, pairs)
        present = experts.unique().tolist()
        rows, values = [in_order[:0]], [torch.empty(0, shape.outputs, device=pairs.device)]
        for expert in {*present[:: len(present) // CHECKED_EXPERTS + 1], *present[-1:]}:
            own = in_order[experts == expert]
            x = Activations(*(None if part is None else part[sources[own]] for part in self._x))
            y = self._reference(x, self._copies[0].expert(expert))
            rows.append(targets[own])
            values.append(y if shape.gated else y * self._gains.flatten()[pairs[own], None])
        return torch.cat(rows), torch.cat(values)
