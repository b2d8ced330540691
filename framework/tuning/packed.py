"""Weight-only GEMMs to tune. They run as a model runs them, under a table that holds the tiles on
trial, so nothing here knows which kernel takes a step, or by what rules."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
import triton
from msgspec import structs
from torch import Tensor

from framework.quant.weight_only import format_with
from framework.tuning.gemms import Gemm
from framework.tuning.operands import ACTIVATION, MOST_CALLS, TOLERANCE, Operands, Weights
from framework.weights.source import Stored
from partita_kernels.check import row_error
from partita_kernels.gemm.shape import GemmShape
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import use_tables
from partita_kernels.gemm.tuned import Tables, step_of
from partita_kernels.launch import survey
from partita_kernels.norm.fused import add_norm
from partita_kernels.operands import Activations, Matrix, Packing
from partita_kernels.routing.reference import NO_EXPERT
from partita_kernels.weight_only import fused, reference, tuned

META = torch.device("meta")

for kernel in vars(fused).values():  # as in `operands.py`
    if isinstance(kernel, triton.KernelInterface):
        hash(kernel)


class _Trial(Tables):
    """Answers with `tiles` for one shape, and notes what the rules would have chosen."""

    def __init__(self, shape: GemmShape, tiles: Tiles | None) -> None:
        super().__init__()
        self._shape, self._tiles = shape, tiles
        self.rules: Tiles | None = None

    def find(self, shape: GemmShape, weight: Matrix, tokens: int, rules: Tiles) -> Tiles | None:
        if shape != self._shape:
            return None
        self.rules = rules
        return None if self._tiles == rules else self._tiles


@contextmanager
def _trying(shape: GemmShape, tiles: Tiles | None) -> Iterator[_Trial]:
    earlier = use_tables(trial := _Trial(shape, tiles))
    try:
        yield trial
    finally:
        use_tables(earlier)


class PackedGemm(Gemm, frozen=True, kw_only=True):
    packing: Packing

    def matrix(self, device: torch.device) -> Matrix:
        shape, packing = self.shape, self.packing._replace(inputs=self.shape.inputs)
        experts, rows = (shape.experts,) * bool(shape.experts), shape.outputs * (1 + shape.gated)
        place = (getattr(torch, self.dtype), device)
        return format_with(packing).allocate(experts, [range(rows)], shape.inputs, *place)

    def rules(self, tokens: int) -> Tiles:
        step = _tiled_step(self, tokens)
        assert step, "only the token counts that use tiles are tuned"
        return step[1]

    def runnable(self, tiles: Tiles, tokens: int) -> Tiles:
        return tuned.runnable(tiles, self.shape, self.matrix(META), self.rules(tokens))

    def weights(self, device: torch.device, cold_bytes: int = 0) -> Weights:
        return _PackedWeights(self, device, cold_bytes)

    def uses_tiles(self, tokens: int) -> bool:
        return _tiled_step(self, tokens) is not None

    @property
    def layer(self) -> list["PackedGemm"]:
        """Itself; or for experts, which are timed whole, their first GEMM and their second."""
        if not (shape := self.shape).experts:
            return [self]
        role = "experts_down" if shape.gated else "experts_up"
        other = structs.replace(shape, role=role, outputs=shape.inputs, inputs=shape.outputs)
        partner = structs.replace(self, shape=other)
        return [self, partner] if shape.gated else [partner, self]


@functools.cache
def _tiled_step(gemm: PackedGemm, tokens: int) -> tuple[int, Tiles] | None:
    """The nearest token count that shares this one's entry and uses tiles, and the rules' tiles
    for it."""
    most, weights = step_of(tokens), _PackedWeights(gemm, META)
    sizes = range(most, most // 2, -max(1, most // 8))
    for size in sorted(sizes, key=lambda size: abs(size - tokens)):
        with survey(), _trying(gemm.shape, None) as trial:
            _PackedOperands(weights, size).call(fused)
        if trial.rules:
            return size, trial.rules
    return None


def _random(gemm: PackedGemm, device: torch.device) -> Matrix:
    weight = gemm.matrix(device)
    assert weight.packing
    rows, inputs = weight.values.shape[-2], weight.packing.inputs
    if device != META:
        for each in [*map(weight.expert, range(gemm.shape.experts))] or [weight]:
            values = torch.randn(rows, inputs, device=device) * inputs**-0.5
            format_with(weight.packing).write(each, 0, Stored(values, range(rows), range(inputs)))
    return weight


def _copy(weight: Matrix) -> Matrix:
    assert weight.scales is not None
    return weight._replace(values=weight.values.clone(), scales=weight.scales.clone())


class _PackedWeights(Weights):
    gemm: PackedGemm

    def __init__(self, gemm: PackedGemm, device: torch.device, cold_bytes: int = 0) -> None:
        super().__init__(gemm, device, cold_bytes)
        first = [_random(each, device) for each in gemm.layer]
        self.nbytes = sum(weight.nbytes for weight in first)
        more = min(MOST_CALLS - 1, cold_bytes // self.nbytes)
        self.layers = [first, *([*map(_copy, first)] for _ in range(more))]

    def operands(self, tokens: int) -> Operands:
        step = _tiled_step(self.gemm, tokens)
        return _PackedOperands(self, step[0] if step else tokens)


class _PackedOperands(Operands):
    def __init__(self, weights: _PackedWeights, tokens: int) -> None:
        super().__init__(weights, tokens)
        self._layers, shape = weights.layers, weights.gemm.shape
        place = {"dtype": getattr(torch, self._gemm.dtype), "device": weights.device}
        self._x = Activations(torch.randn(tokens, weights.gemm.layer[0].shape.inputs, **place))
        met = min(1.0, tokens * shape.choices / self._gemm.routed) if shape.experts else 1.0
        self.calls = min(MOST_CALLS, weights.cold_bytes // int(weights.nbytes * met) + 2)
        self._expected: Tensor | None = None
        if shape.experts:
            self._ids = [self._random_routing() for _ in range(self.calls)]
            self._gains = torch.rand(tokens, shape.choices, device=weights.device) + 0.5
        else:
            self._gains = torch.ones(shape.outputs, **place)
            self._residual = torch.zeros(tokens, shape.outputs, **place)

    def call(self, kernels: ModuleType, call: int = 0) -> Tensor:
        """[tokens, partials, outputs]"""
        gemm, x, layers = self._gemm, self._x, self._layers
        matrices = layers[call % len(layers)]
        out: Tensor
        if gemm.shape.experts:
            has_gaps = gemm.routed + gemm.shared > gemm.shape.experts
            ids = self._ids[call]
            out = kernels.run_experts(x, ids, self._gains, *matrices, ACTIVATION, has_gaps)
        elif gemm.shape.role == "terms":
            out = kernels.linear_partials(x, *matrices)
        elif gemm.shape.gated:
            out = kernels.gated_linear(x, *matrices, None, ACTIVATION)[:, None]
        else:
            out = kernels.linear(x, *matrices)[:, None]
        return out

    def run(self, tiles: Tiles, call: int = 0) -> Tensor:
        with _trying(self._gemm.shape, tiles):
            partials = self.call(fused, call)
        if self._gemm.shape.role == "terms":
            add_norm(partials, self._residual, self._gains, 1e-6)
        return partials

    def is_right(self, tiles: Tiles) -> bool:
        if self._expected is None:
            self._expected = self.call(reference).float().sum(1)
        self.run(tiles).fill_(torch.nan)  # or memory that is reused could hold the right result
        found, expected = self.run(tiles).float().sum(1), self._expected
        if self._gemm.shape.experts:
            routed = (self._ids[0] != NO_EXPERT).any(1)
            found, expected = found[routed], expected[routed]
        return not len(found) or row_error(found, expected) <= TOLERANCE
