"""Which kernel takes a GEMM: `vector.py`, `hopper/`, or the tiles that serve every case."""

from typing import Literal

import triton

from partita_kernels.gemm.tiling import UNGROUPED_TOKENS, Kind
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import invariant
from partita_kernels.operands import GROUP, Matrix

Kernel = Literal["vectors", "resident", "pipeline", "tiles"]

LONGEST_VECTOR_BYTES = 8192  # of a row of weights, which must fit in registers with its input
MOST_REREAD_BYTES = 16 << 20  # from the L2 cache
LEAST_PIPELINED_TOKENS = 129  # of a dense GEMM; smaller tiles serve fewer better
LEAST_PIPELINED_INPUTS, LEAST_PIPELINED_PAIRS = 1024, 64  # by channel; pairs for each expert
MOST_RESIDENT_TOKENS = 64
RESIDENT_ROWS, MOST_RESIDENT_INPUTS = 64, 2048  # the weights in one SM's shared memory


def _suits_hopper(weight: Matrix) -> bool:
    height, inputs = weight.values.shape[-2:]
    blocked = weight.encoding == "fp8_group" and weight.scale_rows == GROUP
    whole = height % (2 * GROUP) == 0 == inputs % GROUP
    narrow = weight.dtype.itemsize == 2  # wider results would not fit through shared memory
    return current_gpu().gluon and blocked and whole and narrow


def _suits_channels(weight: Matrix, may_be_ragged: bool) -> bool:
    """Whether the pipeline takes it with a scale for each output, as in int8 and FP8 by channel."""
    height, inputs = weight.values.shape[-2:]
    whole = height % (16 if may_be_ragged else 2 * GROUP) == 0 == inputs % GROUP
    deep = weight.encoding in ("int8", "fp8") and inputs >= LEAST_PIPELINED_INPUTS
    return current_gpu().gluon and whole and deep and height > GROUP and weight.dtype.itemsize == 2


def pipelines_by_channel(pairs: int, weight: Matrix) -> bool:
    """For one GEMM of the experts, which `expert_kernel` has left to the tiles."""
    busy = pairs >= LEAST_PIPELINED_PAIRS * len(weight.values)
    tall = weight.values.shape[1] >= 8 * GROUP  # or the gathered tokens come from memory each time
    usual = not invariant() and weight.bias is None
    return busy and tall and usual and _suits_channels(weight, may_be_ragged=False)


def resident_splits(weight: Matrix, kind: Kind) -> int:
    """The partials that spread this matrix over the SMs; 0 if they cannot hold it."""
    height, inputs = weight.values.shape
    for splits in {"whole": (1,), "terms": (4, 2, 1)}.get(kind, ()):
        fits = inputs <= splits * MOST_RESIDENT_INPUTS and inputs % (splits * 2 * GROUP) == 0
        if fits and splits * height <= current_gpu().sms * RESIDENT_ROWS:
            return splits
    return 0


def dense_kernel(tokens: int, weight: Matrix, kind: Kind, has_bias: bool = False) -> Kernel:
    height, inputs = weight.values.shape
    if invariant():
        return "tiles"
    # So few rows would make a handful of tiles. Each may have an SM, and be read for every token.
    narrow = height <= current_gpu().sms
    again = narrow and kind == "whole" and tokens * weight.values.nbytes <= MOST_REREAD_BYTES
    few = tokens == 1 or (again and tokens <= MOST_RESIDENT_TOKENS and weight.encoding == "plain")
    if few and inputs * weight.values.itemsize <= LONGEST_VECTOR_BYTES * (1 + narrow):
        return "vectors"
    blocked = _suits_hopper(weight)
    if has_bias or kind == "precise" or not (blocked or _suits_channels(weight, kind != "gated")):
        return "tiles"
    if blocked and tokens <= MOST_RESIDENT_TOKENS and resident_splits(weight, kind):
        return "resident"
    if tokens < LEAST_PIPELINED_TOKENS:
        return "tiles"
    units, sms = triton.cdiv(tokens, GROUP) * triton.cdiv(height, 2 * GROUP), current_gpu().sms
    waves = triton.cdiv(units, sms)
    least = 0.5 if waves == 1 and tokens > 2 * GROUP else 0.66
    return "pipeline" if units >= waves * sms * least else "tiles"


def expert_kernel(tokens: int, choices: int, weight: Matrix, gated: bool) -> Kernel:
    """Unless both GEMMs of the experts want the same kernel, they take tiles."""
    experts, height, inputs = weight.values.shape
    hidden, width = (inputs, height // 2) if gated else (height, inputs)
    if invariant():
        return "tiles"
    if tokens <= UNGROUPED_TOKENS:
        fits = max(hidden, width) * weight.values.itemsize <= LONGEST_VECTOR_BYTES
        return "vectors" if fits else "tiles"
    units = max(min(experts, tokens * choices), tokens * choices // GROUP) * width // GROUP
    return "pipeline" if _suits_hopper(weight) and units >= current_gpu().sms else "tiles"
