"""Turning packed weights into the operand of a matmul, in registers."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.operands import Matrix, cdiv
from partita_kernels.weight_only import layout
from partita_kernels.weight_only.layout import BITS, MIDDLES, extra, padded_inputs

CHUNK, RUN = tl.constexpr(layout.CHUNK), tl.constexpr(layout.RUN)
# FP4's bits, moved to the top of a float, give its value but for a power of two. The scale cannot
# make up for all of that without overflowing. By dtype: the factor on the scale, and on the sum.
FP4_FACTORS = {torch.bfloat16: (2.0**94, 2.0**32), torch.float16: (2.0**6, 2.0**8)}
SCALE_KINDS = {torch.float8_e4m3fn: "e4m3", torch.uint8: "e8m0"}


@dataclass(frozen=True)
class Packed:
    """What every kernel of this family is compiled for."""

    codes: str
    bits: int
    middle: int
    inputs: int
    padded: int
    group: int
    groups: int
    chunk_groups: int  # groups in a chunk, at least one
    scales: str  # "float", "e4m3" or "e8m0"
    has_zeros: bool
    has_gains: bool
    scattered: bool
    paired: bool  # two weights are decoded at once, in assembly
    boost: float  # multiplies the scales
    restore: float  # multiplies the sums


def describe(weight: Matrix) -> dict[str, Any]:
    """The fields of `Packed`."""
    packing = weight.packing
    assert packing and weight.scales is not None and weight.values.is_contiguous()
    scattered, bits = "input_groups" in packing.extras, BITS[packing.codes]
    paired = bits == 4 and weight.dtype.itemsize == 2 and not triton.knobs.runtime.interpret
    boost, restore = FP4_FACTORS[weight.dtype] if paired and packing.codes == "fp4" else (1.0, 1.0)
    return {
        "codes": packing.codes,
        "bits": bits,
        "middle": MIDDLES.get(packing.codes, 0),
        "inputs": packing.inputs,
        "padded": padded_inputs(packing),
        "group": packing.group,
        "groups": weight.scales.shape[-1],
        "chunk_groups": cdiv(layout.CHUNK, packing.group) if packing.group else 1,
        "scales": SCALE_KINDS.get(weight.scales.dtype, "float"),
        "has_zeros": "zeros" in packing.extras,
        "has_gains": "gains" in packing.extras,
        "scattered": scattered,
        "paired": paired,
        "boost": boost,
        "restore": restore,
    }


def tensors(weight: Matrix) -> tuple[Tensor, ...]:
    """Codes, scales, zeros, gains and input groups. The codes stand in for those that it lacks."""
    assert weight.scales is not None
    # As bytes, because Triton has no FP8 type before sm_89.
    scales = weight.scales.view(torch.uint8) if weight.scales.itemsize == 1 else weight.scales
    extras = (extra(weight, name) for name in ("zeros", "gains", "input_groups"))
    return weight.values, scales, *(weight.values if each is None else each for each in extras)


@triton.jit
def _fp8_values(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint32)
    return ((bits & 0x7F) << 20 | (bits & 0x80) << 24).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def scale_values(scales: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.scales == "e4m3":  # never negative
        return (scales.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120
    elif P.scales == "e8m0":
        return (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def run_inputs(first: tl.tensor, J: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """[1, P.k / 4]: the inputs in run J of each chunk, for the P.k inputs from `first`."""
    words = tl.arange(0, P.k // 4)
    inputs = first + RUN * J + words // RUN * CHUNK + words % RUN
    return tl.max_contiguous(tl.multiple_of(inputs, RUN), RUN)[None, :]


@triton.jit
def _of_groups(
    table: tl.tensor, lines: tl.tensor, step: tl.tensor, J: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Scales or zero points of run J. A load of one column needs no change of layout."""
    table += lines[:, None] * P.groups
    if P.group == 0:
        return tl.load(table)
    elif P.group >= P.k:
        return tl.load(table + step // (P.group // P.k))
    else:
        first = step * (P.k // P.group)
        found = tl.load(table + first + RUN * J // P.group)
        for chunk in tl.static_range(1, P.k // CHUNK):
            group = first + (chunk * CHUNK + RUN * J) // P.group
            if P.padded % P.k != 0:
                group = tl.minimum(group, P.groups - 1)
            later = tl.arange(0, P.k // 4)[None, :] >= chunk * RUN
            found = tl.where(later, tl.load(table + group), found)
        return found


@triton.constexpr_function
def assembly(codes: str, wide_exponent: bool, run: int) -> str:
    """Decodes $1, two words, with the scales $2 and the negated zero points $3."""
    fma = "fma.rn.bf16x2" if wide_exponent else "fma.rn.f16x2"
    if codes == "int4":  # beside these bits, a nibble is added to 128 or to 1024
        magic, one = ("0x43004300", "0x3F803F80") if wide_exponent else ("0x64006400", "0x3C003C00")
        body = (
            f"shr.b32 t, $1, {4 * run}; lop3.b32 t, t, 0x000F000F, {magic}, 0xEA;"
            f"mov.b32 u, {one}; {fma} t, t, u, $3;"
        )
    elif wide_exponent:  # multiplying makes two copies of a nibble: for the sign, and for the rest
        byte, nibble = 8 * (run // 2), 4 * (run % 2)
        body = (
            f"shr.b32 t, $1, {byte}; and.b32 t, t, {0x000F000F << nibble};"
            f"mul.lo.u32 t, t, {0x1040 >> nibble}; and.b32 t, t, 0x81C081C0;"
        )
    else:
        body = (
            f"shl.b32 t, $1, {12 - 4 * run}; and.b32 u, t, 0x80008000;"
            "shr.b32 t, t, 3; lop3.b32 t, t, 0x0E000E00, u, 0xEA;"
        )
    return f"{{ .reg .b32 t, u; {body} mov.b32 u, 0x80008000; {fma} $0, t, $2, u; }}"


@triton.jit
def load_words(weights: tl.tuple, lines: tl.tensor, step: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """int16 [rows, P.k / 4] of 4-bit codes. `decode_run` loads wider ones itself."""
    if P.bits == 8:
        return step
    else:
        words = step * (P.k // 4) + tl.arange(0, P.k // 4)[None, :]
        pointers = weights[0].to(tl.pointer_type(tl.int16)) + lines[:, None] * (P.padded // 4)
        if P.padded % P.k == 0:
            return tl.load(pointers + words)
        else:
            return tl.load(pointers + words, words < P.padded // 4, 0)


# The weights [rows, P.k / 4] at `run_inputs`, without their gain, and P.restore times too small.
# `lines` is int64 and counts rows through all experts. Past the inputs they are finite.
@triton.jit
def decode_run(
    weights: tl.tuple,
    words: tl.tensor,
    expert: tl.tensor,
    lines: tl.tensor,
    step: tl.tensor,
    J: tl.constexpr,
    KIND: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    codes, scales, zeros, _, input_groups = weights
    inputs = run_inputs(step * P.k, J, P)
    if P.scattered:
        groups = tl.load(input_groups + expert * P.padded + inputs, inputs < P.padded, 0)
        places = lines[:, None] * P.groups + groups
        scale, zero = scale_values(tl.load(scales + places), P), tl.load(zeros + places)
    else:
        scale = scale_values(_of_groups(scales, lines, step, J, P), P)
        zero = _of_groups(zeros, lines, step, J, P) if P.has_zeros else P.middle
    zero += tl.zeros((1, 1), tl.float32)
    if P.paired:
        WIDE: tl.constexpr = tl.bfloat16 == KIND
        scale, zero = (scale * P.boost).to(KIND), (-zero - (128 if WIDE else 1024)).to(KIND)
        return tl.inline_asm_elementwise(
            assembly(P.codes, WIDE, J), "=r,r,r,r", [words, scale, zero], scale.dtype, True, 2
        )
    else:
        if P.bits == 8:
            found = tl.load(codes + lines[:, None] * P.padded + inputs, inputs < P.padded, 0)
        else:
            found = words.to(tl.int32) >> 4 * J & 15
        if P.codes == "fp8":
            values = _fp8_values(found)
        elif P.codes == "fp4":
            values = ((found & 7) << 22 | (found & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
        else:
            values = found.to(tl.float32) - zero
        return (values * scale).to(KIND)


@triton.jit
def row_factors(weights: tl.tuple, lines: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """What `decode_run` leaves out."""
    if P.has_gains:
        return P.restore * tl.load(weights[3] + lines)[:, None]
    else:
        return P.restore
