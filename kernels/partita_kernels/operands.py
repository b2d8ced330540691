"""The operands of a GEMM, as kernels pass them to each other."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# How a GEMM wants its input: as it is, or in 8 bits with a scale a token or a group.
Encoding = Literal["plain", "int8", "fp8", "fp8_group"]

GROUP = 128  # channels that share a scale in "fp8_group", and in the weights that go with it
CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "fp8_group": torch.float8_e4m3fn}
CODE_LIMITS = {"int8": 127.0, "fp8": 448.0, "fp8_group": 448.0}
SMALLEST_AMAX = 1e-12  # keeps the scale of an all-zero row above zero


def cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def next_power_of_2(size: int) -> int:
    """Triton's own, like its `cdiv`, is so slow on the host that it shows in a start."""
    return size and 1 << (int(size) - 1).bit_length()


def scale_columns(encoding: Encoding, width: int) -> int:
    return cdiv(width, GROUP) if encoding == "fp8_group" else 1


class Activations(NamedTuple):
    """[tokens, width] in the forms that its consumers asked for. A value is code * scale."""

    plain: Tensor | None
    codes: Tensor | None = None
    scales: Tensor | None = None  # float32 [tokens, scale_columns]

    @classmethod
    def empty(
        cls, like: Tensor, dtype: torch.dtype, encoding: Encoding, keep_plain: bool
    ) -> "Activations":
        tokens, width = like.shape[0], like.shape[-1]
        wants_plain = keep_plain or encoding == "plain"
        plain = like.new_empty(tokens, width, dtype=dtype) if wants_plain else None
        if encoding == "plain":
            return cls(plain)
        codes = like.new_empty(tokens, width, dtype=CODE_TYPES[encoding])
        scales = like.new_empty(tokens, scale_columns(encoding, width), dtype=torch.float32)
        return cls(plain, codes, scales)

    @property
    def tokens(self) -> int:
        return next(len(form) for form in self if form is not None)

    def operand(self, encoding: Encoding) -> Tensor:
        values = self.plain if encoding == "plain" else self.codes
        assert values is not None, f"these activations were not emitted as {encoding}"
        return values


class Packing(NamedTuple):
    """How weights are held that a GEMM decodes on their way in: see `weight_only/layout.py`."""

    codes: Literal["int4", "fp4", "int8", "fp8"]
    inputs: int
    group: int  # inputs that share a scale; 0: the whole row
    extras: tuple[Literal["zeros", "gains", "input_groups"], ...] = ()  # names those of `Matrix`


class Matrix(NamedTuple):
    """Weights [outputs, inputs], or [experts, outputs, inputs]. A value is code * scale."""

    values: Tensor
    dtype: torch.dtype  # of the GEMM
    encoding: Encoding = "plain"  # of the input that it multiplies
    scales: Tensor | None = None  # float32 [..., ceil(outputs / scale_rows), scale_columns]
    scale_rows: int = 1  # adjacent rows that share a scale
    extras: tuple[Tensor, ...] = ()  # whatever else a format keeps, with the same expert axis
    bias: Tensor | None = None  # of experts: [experts, outputs]. A dense GEMM is given its own
    packing: Packing | None = None
    fresh: bool = False  # the launch before writes the values, so they cannot be fetched early

    def expert(self, index: int) -> "Matrix":
        scales = None if self.scales is None else self.scales[index]
        extras = self.extras and tuple(extra[index] for extra in self.extras)
        bias = None if self.bias is None else self.bias[index]
        return self._replace(values=self.values[index], scales=scales, extras=extras, bias=bias)

    @property
    def nbytes(self) -> int:
        tensors = (self.values, self.scales, self.bias, *self.extras)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)
