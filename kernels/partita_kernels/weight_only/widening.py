"""A dense matrix in the model's dtype. For many tokens this costs less than decoding each tile."""

from dataclasses import dataclass

import triton
import triton.language as tl

from partita_kernels.launch import await_inputs, launch
from partita_kernels.operands import Matrix, cdiv
from partita_kernels.weight_only.decoding import (
    Packed,
    decode_run,
    describe,
    load_words,
    row_factors,
    run_inputs,
    tensors,
)

ROWS, INPUTS = 32, 128  # of a program


@dataclass(frozen=True)
class _Variant(Packed):
    n: int = ROWS
    k: int = INPUTS


# out [height, P.inputs] is contiguous and fully overwritten.
# Grid: (cdiv(P.inputs, P.k), cdiv(height, P.n)).
@triton.jit
def _widen(
    weights: tl.tuple, out: tl.tensor, height: tl.tensor, P: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    step, rows = tl.program_id(0), tl.program_id(1) * P.n + tl.arange(0, P.n)
    lines = tl.minimum(rows, height - 1).to(tl.int64)
    words = load_words(weights, lines, step, P)
    await_inputs(OVERLAP)
    for J in tl.static_range(4):
        values = decode_run(weights, words, 0, lines, step, J, out.dtype.element_ty, P)
        if P.codes == "fp4":
            values = values.to(tl.float32) * row_factors(weights, lines, P)
        inputs = run_inputs(step * P.k, J, P)
        inside = (rows < height)[:, None] & (inputs < P.inputs)
        tl.store(out + lines[:, None] * P.inputs + inputs, values, inside)


def widened(weight: Matrix) -> Matrix:
    variant, height = _Variant(**describe(weight)), len(weight.values)
    out = weight.values.new_empty(height, variant.inputs, dtype=weight.dtype)
    grid = (cdiv(variant.inputs, INPUTS), cdiv(height, ROWS))
    launch(_widen, grid, tensors(weight), out, height, variant)
    return Matrix(out, weight.dtype, fresh=True)
