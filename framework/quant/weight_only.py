"""Weights that stay in 4 or 8 bits, multiplied by activations in the model's dtype."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.architecture import Projection
from framework.arithmetic import cdiv
from framework.errors import CheckpointError
from framework.planner.storage import MX_BLOCK
from framework.quant.format import Format, Gemm
from framework.weights.source import Stored
from framework.weights.upload import uploaded
from partita_kernels.moe.interface import MoeBackend
from partita_kernels.nvfp4 import codes as nvfp4
from partita_kernels.operands import Matrix, Packing
from partita_kernels.ops import Ops
from partita_kernels.weight_only import layout, rounding


class WeightOnly(Format):
    """A `Matrix` as in `partita_kernels.weight_only.layout`.

    The "tables" of a set of rows are their scales, and then any zero points or gains.
    """

    @abstractmethod
    def _packing(self, inputs: int) -> Packing: ...

    @abstractmethod
    def _scale_type(self, dtype: torch.dtype) -> torch.dtype: ...

    @abstractmethod
    def _round(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Codes and tables for float32 [rows, groups, inputs of a group]."""

    @abstractmethod
    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        """The tables for stored codes of our kind, if these can stay as they are."""

    def _groups(self, packing: Packing) -> int:
        return cdiv(layout.padded_inputs(packing), packing.group) if packing.group else 1

    @property
    def column_block(self) -> int:
        return self._packing(0).group or 1

    def allocate(
        self,
        experts: tuple[int, ...],
        parts: list[range],
        inputs: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Matrix:
        packing, rows = self._packing(inputs), (*experts, sum(map(len, parts)))
        padded, grid = layout.padded_inputs(packing), (*rows, self._groups(packing))
        forms = {
            "codes": ((*rows, padded * layout.BITS[packing.codes] // 8), torch.uint8),
            "scales": (grid, self._scale_type(dtype)),
            "zeros": (grid, torch.uint8),
            "gains": (rows, torch.float32),
            "input_groups": ((*experts, padded), torch.int16),
        }
        codes, scales, *extras = (
            torch.empty(forms[name][0], dtype=forms[name][1], device=device)
            for name in ("codes", "scales", *packing.extras)
        )
        return Matrix(codes, dtype, scales=scales, extras=tuple(extras), packing=packing)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        packing, device = target.packing, target.values.device
        assert packing
        if stored.codes == packing.codes and (tables := self._kept(stored, device)):
            for place, rows in stored.pieces(row):
                codes = stored.read(rows, device)
                signed = codes.dtype == torch.int8
                codes = codes.view(torch.uint8)
                target.values[place] = layout.pack(codes ^ 128 if signed else codes, packing)
            _write_tables(target, slice(row, row + len(stored.rows)), tables)
            return
        group = packing.group or packing.inputs
        for place, values in stored.decoded_pieces(device, row):
            groups = F.pad(values, (0, -packing.inputs % group)).unflatten(1, (-1, group))
            codes, *rounded = self._round(groups.contiguous(), target.dtype)
            target.values[place] = layout.pack(codes[:, : packing.inputs], packing)
            _write_tables(target, place, tuple(rounded))

    def gemm(self, ops: Ops) -> Gemm:
        return ops.module("weight_only")

    def experts(self, backend: MoeBackend) -> MoeBackend:
        variant = "reference" if backend.in_pytorch else "fused"
        return import_module(f"partita_kernels.weight_only.{variant}").Backend()


def _write_tables(target: Matrix, place: slice, tables: tuple[Tensor, ...]) -> None:
    assert target.scales is not None
    for held, table in zip((target.scales, *target.extras), tables, strict=False):
        held, table = held[place].view(len(table), -1), table.reshape(len(table), -1)
        held[:, : table.shape[1]] = table
        held[:, table.shape[1] :].view(torch.uint8).zero_()  # kernels read the padding's too


def _own_scales(stored: Stored, group: int, device: torch.device) -> Tensor | None:
    scales = stored.scales_every(1, group or len(stored.columns))
    return None if scales is None else uploaded(scales, device)


class Nvfp4(WeightOnly):
    """A gain for each row keeps the parts of a fused matrix exact, whatever their own gains."""

    def _packing(self, inputs: int) -> Packing:
        return Packing("fp4", inputs, nvfp4.BLOCK, ("gains",))

    def _scale_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn

    def _round(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return nvfp4.quantize(groups.flatten(1))

    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        if stored.block[1] != nvfp4.BLOCK:
            return None
        scales = _own_scales(stored, nvfp4.BLOCK, device)
        if scales is None:
            return None
        return scales, torch.full((len(scales),), stored.gain, device=device)


@dataclass(frozen=True)
class Microscaled(WeightOnly):
    """MXFP4 and MXFP8: a power of two for every 32 floats."""

    bits: int

    def held_for(self, backend: MoeBackend) -> Format:
        if self.bits == 4 and backend.swizzles_mxfp4:  # that module imports the backend's library
            swizzled: Format = import_module("framework.quant.swizzled").SwizzledMxfp4(self.bits)
            return swizzled
        return self

    def _packing(self, inputs: int) -> Packing:
        return Packing("fp4" if self.bits == 4 else "fp8", inputs, MX_BLOCK)

    def _scale_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8

    def _round(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return rounding.to_mxfp4(groups) if self.bits == 4 else rounding.to_fp8(groups, True)

    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        if stored.scales is None or stored.scales.dtype != torch.float8_e8m0fnu:
            return None
        scales = _own_scales(
            stored._replace(scales=stored.scales.view(torch.uint8)), MX_BLOCK, device
        )
        return None if scales is None else (scales,)


@dataclass(frozen=True)
class Fp8Weights(WeightOnly):
    group: int

    def _packing(self, inputs: int) -> Packing:
        return Packing("fp8", inputs, self.group)

    def _scale_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def _round(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return rounding.to_fp8(groups, False)

    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        scales = _own_scales(stored, self.group, device)
        return None if scales is None else (scales.float(),)


@dataclass(frozen=True)
class Integers(WeightOnly):
    bits: int
    group: int
    asymmetric: bool

    def _packing(self, inputs: int) -> Packing:
        packing = Packing("int4" if self.bits == 4 else "int8", inputs, self.group)
        return packing._replace(extras=("zeros",)) if self.asymmetric else packing

    def _scale_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _round(self, groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        codes, scales, zeros = rounding.to_integers(groups, self.bits, self.asymmetric, dtype)
        return (codes, scales, zeros) if self.asymmetric else (codes, scales)

    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        if (scales := _own_scales(stored, self.group, device)) is None:
            return None
        middle = 1 << self.bits - 1
        zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        if stored.integers and stored.integers.zeros and stored.scales is not None:
            whole = stored.integers.zero_points(stored.rows, stored.scales.shape[1], device)
            zeros = whole[:, stored.input_groups(device)[:: self.group or len(stored.columns)]]
            if not self.asymmetric and (zeros != middle).any():
                return None
        return (scales, zeros) if self.asymmetric else (scales,)


@dataclass(frozen=True)
class ScatteredIntegers(Integers):
    """GPTQ's act order. Any input may be in any group, so a rank holds all of a row's scales."""

    whole_inputs: int = 0

    @property
    def column_block(self) -> int:
        return 1

    def holding(self, projection: Projection) -> Format:
        return replace(self, whole_inputs=projection.inputs)

    def _packing(self, inputs: int) -> Packing:
        return super()._packing(inputs)._replace(extras=("zeros", "input_groups"))

    def _groups(self, packing: Packing) -> int:
        return cdiv(self.whole_inputs, self.group)

    def _keeps(self, stored: Stored) -> bool:
        bits = stored.integers and stored.integers.codes.bits
        return bits == self.bits and stored.block[1] == self.group

    def _kept(self, stored: Stored, device: torch.device) -> tuple[Tensor, ...] | None:
        if not (self._keeps(stored) and stored.integers and stored.scales is not None):
            return None
        scales = uploaded(stored.scales[stored.rows.start : stored.rows.stop], device)
        return scales, stored.integers.zero_points(stored.rows, scales.shape[1], device)

    def write(self, target: Matrix, row: int, stored: Stored) -> None:
        super().write(target, row, stored)
        held = target.extras[1]
        groups = torch.arange(len(stored.columns), device=held.device) // self.group
        if self._keeps(stored):
            groups = stored.input_groups(held.device)
        groups = F.pad(groups, (0, len(held) - len(groups))).short()
        if row > 0 and not torch.equal(held, groups):
            raise CheckpointError(
                f"{stored.name} groups its inputs in another order than the projection that it "
                "runs with; convert the checkpoint as it loads, with quant=w8a16"
            )
        held.copy_(groups)


def format_with(packing: Packing) -> WeightOnly:
    """The format whose matrices have this packing."""
    bits, group = layout.BITS[packing.codes], packing.group
    if "input_groups" in packing.extras:
        return ScatteredIntegers(bits, group, True, packing.inputs)
    if packing.codes in layout.MIDDLES:
        return Integers(bits, group, "zeros" in packing.extras)
    if group == MX_BLOCK:
        return Microscaled(bits)
    return Nvfp4() if bits == 4 else Fp8Weights(group)
