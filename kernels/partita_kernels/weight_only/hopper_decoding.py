"""For `hopper.py`: fetching scales and zero points, and decoding a chunk of 4-bit codes with them
into the tensor cores' operand."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from partita_kernels.weight_only.decoding import CHUNK, RUN, assembly, scale_values
from partita_kernels.weight_only.tiling import PIPELINED_ROWS

_TO_BFLOAT16S, _TO_FLOAT16S = (
    gl.constexpr(f"cvt.rn.{to}x2.f32 $0, $2, $1;") for to in ("bf16", "f16")
)
ROWS = gl.constexpr(PIPELINED_ROWS)
# The four threads that share a row each fetch the scales of one chunk.
BY_CHUNK = gl.constexpr(
    gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)


@gluon.constexpr_function
def accumulator_layout(tokens: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 16])


@gluon.constexpr_function
def operand_layout(tokens: int) -> Any:
    return gl.DotOperandLayout(0, accumulator_layout(tokens), k_width=2)


@gluon.constexpr_function
def _word_type(bits: int) -> Any:
    return {8: gl.uint8, 16: gl.uint16, 32: gl.uint32}[bits]


@gluon.constexpr_function
def _boosted(wide_exponent: bool, boost: float) -> str:
    """Makes up for the bias of two FP8 exponents in 16-bit floats, and multiplies by `boost`."""
    name, bias, fraction_bits = ("bf16", 127, 7) if wide_exponent else ("f16", 15, 10)
    powers = (bias - 7, int(boost).bit_length() - 1)
    first, second = ((power + bias << fraction_bits) * 0x10001 for power in powers)
    return (
        f"{{ .reg .b32 t; mov.b32 t, {first}; mul.rn.{name}x2 $0, $1, t;"
        f"mov.b32 t, {second}; mul.rn.{name}x2 $0, $0, t; }}"
    )


@gluon.constexpr_function
def _shuffle(lane: int) -> str:
    return f"shfl.sync.idx.b32 $0, $1, {lane}, 0x1C03, -1;"


@gluon.jit
def side_lines(
    place: gl.tuple, SIDE: gl.constexpr, LAYOUT: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """A side's rows, counted through all experts. Past the matrix they repeat its last."""
    first, apart, last = place
    lines = first + SIDE * apart + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(lines, last).to(gl.int64)


@gluon.jit
def _load_word(table: gl.tensor, lines: gl.tensor, step: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """[ROWS, 4]: each chunk's scales or zero points, as one word."""
    WORD: gl.constexpr = _word_type(table.dtype.element_ty.primitive_bitwidth * P.chunk_groups)
    WORDS: gl.constexpr = P.groups // P.chunk_groups
    chunks = gl.arange(0, 4, gl.SliceLayout(0, BY_CHUNK)) % (P.k // CHUNK)
    chunks += step * (P.k // CHUNK)
    words = gl.minimum(chunks // (P.group // CHUNK) if P.group > CHUNK else chunks, WORDS - 1)
    return gl.load(table.to(gl.pointer_type(WORD)) + (lines * WORDS)[:, None] + words[None, :])


@gluon.jit
def load_tables(weights: gl.tuple, place: gl.tuple, step: gl.tensor, P: gl.constexpr) -> gl.tuple:
    found = ()  # type: tuple
    for SIDE in gl.static_range(P.sides):
        lines = side_lines(place, SIDE, BY_CHUNK, P)
        scales = _load_word(weights[1], lines, step, P)
        found += ((scales, _load_word(weights[2], lines, step, P) if P.has_zeros else scales),)
    return found


@gluon.jit
def _pack_pair(low: gl.tensor, high: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = _TO_BFLOAT16S if gl.bfloat16 == KIND else _TO_FLOAT16S
    return gl.inline_asm_elementwise(CODE, "=r,f,f", [low, high], gl.uint32, True, 1)


@gluon.jit
def _scale_pair(word: gl.tensor, J: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """The scales of run J % 2 and of the run two further on, in the halves of a word."""
    word = word.to(gl.uint32)
    if P.scales == "float":
        return word
    elif P.scales == "e8m0":
        low, high = scale_values(word & 255, P), scale_values(word >> 8, P)
        return _pack_pair(low * P.boost, high * P.boost, KIND)
    else:
        WIDE: gl.constexpr = gl.bfloat16 == KIND
        bits = (word >> 8 * (J % 2) & 0x007F007F) << (4 if WIDE else 7)
        return gl.inline_asm_elementwise(
            _boosted(WIDE, P.boost), "=r,r", [bits], gl.uint32, True, 1
        )


@gluon.jit
def _of_chunk(
    pairs: gl.tensor, C: gl.constexpr, J: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """[ROWS, RUN], with the value for run J of chunk C in every column."""
    OWNER: gl.constexpr = C - C % (P.group // CHUNK) if P.group > CHUNK else C
    pairs = gl.inline_asm_elementwise(_shuffle(OWNER), "=r,r", [pairs], gl.uint32, True, 1)
    values = (pairs >> 16 * (J // 2 * (P.chunk_groups > 1))).to(gl.uint16).to(KIND, bitcast=True)
    values = gl.join(values, values)
    values = gl.join(values, values).permute((0, 3, 1, 2)).reshape((ROWS, RUN))
    return gl.convert_layout(values, operand_layout(P.m), assert_trivial=True)


@gluon.jit
def decode_chunk(
    words: gl.tensor, tables: gl.tuple, C: gl.constexpr, KIND: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """As `decoding.decode_run`, for all four runs of the step's chunk C."""
    WIDE: gl.constexpr = gl.bfloat16 == KIND
    OFFSET: gl.constexpr = -128.0 if WIDE else -1024.0
    runs = ()  # type: tuple
    for J in gl.static_range(4):
        if P.has_zeros:
            zeros = tables[1].to(gl.uint32)
            zeros = _of_chunk(
                _pack_pair(OFFSET - (zeros & 255), OFFSET - (zeros >> 8), KIND), C, J, KIND, P
            )
        else:
            zeros = gl.full(words.shape, OFFSET - P.middle, KIND, words.type.layout)
        operands = [words, _of_chunk(_scale_pair(tables[0], J, KIND, P), C, J, KIND, P), zeros]
        runs += (
            gl.inline_asm_elementwise(
                assembly(P.codes, WIDE, J), "=r,r,r,r", operands, zeros.dtype, True, 2
            ),
        )
    chunk = gl.join(gl.join(runs[0], runs[1]), gl.join(runs[2], runs[3])).permute((0, 3, 2, 1))
    return chunk.reshape((ROWS, CHUNK))
