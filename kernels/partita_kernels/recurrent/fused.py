import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.activation.fused import sigmoid
from partita_kernels.activation_quant.fused import row_block, store_quantized
from partita_kernels.launch import await_inputs, invariant, launch, starts_next_early, warps_for
from partita_kernels.operands import GROUP, Activations, Encoding, cdiv
from partita_kernels.recurrent.chunked import scan_chunks
from partita_kernels.recurrent.convolution import convolve
from partita_kernels.recurrent.interface import Decay, States, Tokens, Work
from partita_kernels.recurrent.tokenwise import scan_tokens

__all__ = ["convolve", "gated_norm", "scan"]


def scan(x: Tokens, decay: Decay, states: States, work: Work) -> Tensor:
    out = x.values.new_empty(x.values.shape)
    scan_tokens(x, decay, states, work.decodes, out)
    if work.prefills is not None and invariant():  # a prompt must then add as decodes would
        scan_tokens(x, decay, states, work.prefills, out)
    elif work.prefills is not None:
        scan_chunks(x, decay, states, work, out)
    return out


# As `reference.gated_norm`. A line is one group of one token; x and the results are contiguous.
# Grid: (cdiv(lines, R),).
@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    plain: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    WEIGHT_GROUPS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    lines, columns = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, C)[None, :]
    tokens, groups = (lines // GROUPS).to(tl.int64)[:, None], (lines % GROUPS)[:, None]
    inside, places = (lines < count)[:, None] & (columns < WIDTH), groups * WIDTH + columns
    factors = tl.load(weight + groups % WEIGHT_GROUPS * WIDTH + columns, inside, 0.0)
    await_inputs(OVERLAP, EARLY)
    values = tl.load(x + tokens * (GROUPS * WIDTH) + places, inside, 0.0).to(tl.float32)
    gains = tl.load(gate + tokens * GATE_STRIDE + places, inside, 0.0).to(tl.float32)
    gains *= sigmoid(gains)
    if GATE_FIRST:
        values *= gains
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * factors
    if not GATE_FIRST:
        values *= gains
    if codes is None:
        tl.store(plain + tokens * (GROUPS * WIDTH) + places, values, inside)
    else:
        store_quantized(
            values, lines.to(tl.int64), lines < count, codes, scales, WIDTH, "fp8_group"
        )


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float,
    group: int,
    gate_first: bool,
    encoding: Encoding,
) -> Activations:
    assert x.is_contiguous() and gate.stride(1) == 1
    quantizes = encoding == "fp8_group" and group % GROUP == 0
    out = Activations.empty(x, x.dtype, encoding if quantizes else "plain", keep_plain=False)
    groups, columns = x.shape[1] // group, row_block(group)
    lines, rows = len(x) * groups, max(1, 2048 // columns)
    launch(
        _gated_norm,
        (cdiv(lines, rows),),
        *(x, gate, weight, *out, lines, float(eps)),
        *(group, groups, len(weight) // group, gate.stride(0), gate_first, rows, columns),
        starts_next_early(len(x)),
        num_warps=warps_for(rows * columns),
    )
    return out
