"""How a `Matrix` with a `Packing` is held. A weight is (code - zero point) * scale * gain.

    values        uint8 [..., outputs, bytes]; the inputs are padded to whole chunks of 64
    scales        [..., outputs, groups], in a float type, in FP8, or as uint8 exponents
    zeros         uint8, as the scales; without them, integers have the middle of their range
    gains         float32 [..., outputs]
    input_groups  int16 [..., padded inputs], where a group's inputs are not adjacent

A chunk of 4-bit codes is 16 words of 16 bits. Nibble j of word i holds its input 16 * j + i, so
one shift and one mask make a run of 16 adjacent weights. 8-bit codes stay in order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from partita_kernels.nvfp4.codes import fp4_values
from partita_kernels.operands import Matrix, Packing, cdiv

CHUNK, RUN = 64, 16
BITS = {"int4": 4, "fp4": 4, "int8": 8, "fp8": 8}
MIDDLES = {"int4": 8, "int8": 128}


def padded_inputs(packing: Packing) -> int:
    return cdiv(packing.inputs, CHUNK) * CHUNK


def inputs_of(weight: Matrix) -> int:
    assert weight.packing
    return weight.packing.inputs


def extra(weight: Matrix, name: str) -> Tensor | None:
    assert weight.packing
    return dict(zip(map(str, weight.packing.extras), weight.extras, strict=True)).get(name)


def pack(codes: Tensor, packing: Packing) -> Tensor:
    """From uint8 [rows, inputs], one code each."""
    codes = F.pad(codes, (0, padded_inputs(packing) - codes.shape[1]))
    if BITS[packing.codes] == 8:
        return codes
    runs = codes.unflatten(1, (-1, 2, 2, RUN))
    return (runs[:, :, :, 0] | runs[:, :, :, 1] << 4).mT.flatten(1)


def unpack(values: Tensor, packing: Packing) -> Tensor:
    """uint8 [rows, padded inputs]"""
    if BITS[packing.codes] == 8:
        return values
    pairs = values.unflatten(1, (-1, RUN, 2)).mT
    return torch.stack((pairs & 15, pairs >> 4), dim=3).flatten(1)


def scale_values(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def decode(weight: Matrix) -> Tensor:
    """float32 [outputs, inputs]"""
    packing = weight.packing
    assert packing and weight.scales is not None
    codes, scales = unpack(weight.values, packing), scale_values(weight.scales)
    if packing.codes == "fp4":
        values = fp4_values(codes)
    else:
        values = (codes.view(torch.float8_e4m3fn) if packing.codes == "fp8" else codes).float()
    zeros, gains = extra(weight, "zeros"), extra(weight, "gains")
    scales = scales if gains is None else scales * gains[:, None]
    # Every run lies within one group, unless the groups are scattered.
    if (groups := extra(weight, "input_groups")) is None:
        firsts = torch.arange(0, values.shape[1], RUN, device=values.device)
        groups = firsts // (packing.group or values.shape[1])
    groups, runs = groups.long(), values.unflatten(1, (len(groups), -1))
    if packing.codes in MIDDLES:
        runs -= MIDDLES[packing.codes] if zeros is None else zeros[:, groups, None]
    return runs.mul_(scales[:, groups, None]).flatten(1)[:, : packing.inputs]
