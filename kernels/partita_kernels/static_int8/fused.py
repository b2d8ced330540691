import torch
import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation_quant.fused import to_codes
from partita_kernels.launch import await_inputs, launch, warps_for
from partita_kernels.operands import Activations, next_power_of_2


# x and codes are contiguous [tokens, WIDTH], and scales is [tokens]. Grid: (tokens,).
@triton.jit
def _quantize_static(
    x: tl.tensor,
    calibration: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    scale, zero_point = tl.load(calibration), tl.load(calibration + 1)
    await_inputs(OVERLAP)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, C)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scaled = tl.clamp(values * (1.0 / scale) + zero_point, -128.0, 127.0)
    tl.store(codes + token * WIDTH + columns, to_codes(scaled, "int8"), columns < WIDTH)
    tl.store(scales + token, scale + tl.sum(tl.where(values == values, 0.0, values)))


def quantize(x: Tensor, calibration: Tensor) -> Activations:
    assert x.is_contiguous()
    tokens, width = x.shape
    codes = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    block = next_power_of_2(width)
    tensors = (x, calibration, codes, scales)
    launch(_quantize_static, (tokens,), *tensors, width, block, num_warps=warps_for(block))
    return Activations(x, codes, scales)
