"""Which kernel takes a GEMM: `vector.py`, `hopper/`, or the tiles that serve every case."""

from functools import partial
from typing import Literal, NamedTuple

from partita_kernels.gemm.tiling import UNGROUPED_TOKENS, Kind
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import invariant
from partita_kernels.operands import GROUP, Matrix, cdiv

# "summed" is a whole GEMM that runs as partials, which another launch adds up.
Kernel = Literal["vectors", "stream", "pipeline", "tiles", "summed"]

LONGEST_VECTOR_BYTES = 8192  # of a row of weights, which must fit in registers with its input
MOST_REREAD_BYTES = 16 << 20  # from the L2 cache
MOST_STREAMED_TOKENS, LEAST_STREAMED_BYTES = 64, 3 << 20
STREAM_ROWS, STREAM_BYTES = 64, 128  # a tile of weights
DEEP_BYTES, MOST_DEEP_SPLITS = 6144, 16  # of a row, for a few tiles that would be long loops
LEAST_PIPELINED_INPUTS, LEAST_PIPELINED_PAIRS = 1024, 64  # by channel; pairs for each expert
MOST_SHARED_BYTES = 32 << 20  # of tokens, which must stay in L2 while teams are out of step


class Stream(NamedTuple):
    """How `hopper/streaming.py` spreads a matrix over the SMs."""

    groups: int  # tiles of outputs in a program
    splits: int  # along the inputs


def _suits_blocks(weight: Matrix) -> bool:
    """Whether the pipeline takes it in fp8_block."""
    height, inputs = weight.values.shape[-2:]
    blocked = weight.encoding == "fp8_group" and weight.scale_rows == GROUP
    whole = height % (2 * GROUP) == 0 == inputs % GROUP
    narrow = weight.dtype.itemsize == 2  # wider results would not fit through shared memory
    return current_gpu().gluon and blocked and whole and narrow


def _suits_channels(weight: Matrix, may_be_ragged: bool) -> bool:
    """Whether the pipeline takes it with a scale for each output, or with none."""
    height, inputs = weight.values.shape[-2:]
    whole = height % (16 if may_be_ragged else 2 * GROUP) == 0 == inputs % GROUP
    deep = weight.encoding != "fp8_group" and inputs >= LEAST_PIPELINED_INPUTS
    return current_gpu().gluon and whole and deep and height > GROUP and weight.dtype.itemsize == 2


def pipelines_by_channel(pairs: int, weight: Matrix) -> bool:
    """For one GEMM of the experts, which `expert_kernel` has left to the tiles."""
    busy = pairs >= LEAST_PIPELINED_PAIRS * len(weight.values)
    tall = weight.values.shape[1] >= 8 * GROUP  # or the gathered tokens come from memory each time
    usual = not invariant() and weight.bias is None and weight.encoding != "plain"
    return busy and tall and usual and _suits_channels(weight, may_be_ragged=False)


def _is_narrow(weight: Matrix) -> bool:
    """Whether each of its rows could have an SM."""
    return len(weight.values) <= current_gpu().sms


def _is_deep(weight: Matrix) -> bool:
    return weight.values.shape[1] * weight.values.itemsize >= DEEP_BYTES


def vector_splits(weight: Matrix, kind: Kind, has_bias: bool) -> int:
    """The equal parts of a row that fit in registers; 0 if there are none."""
    inputs, plain = weight.values.shape[1], weight.encoding == "plain"
    row_bytes = inputs * weight.values.itemsize
    least = cdiv(row_bytes, LONGEST_VECTOR_BYTES)
    # In 8 bits, each of the many programs would quantise its input again, which costs more.
    if least > 1 and plain and kind == "terms" and not has_bias:
        return next((parts for parts in range(least, 9) if inputs % (parts * GROUP) == 0), 0)
    nearly_full = plain and kind != "gated" and row_bytes >= 1.5 * LONGEST_VECTOR_BYTES
    twice_the_warps = _is_narrow(weight) or nearly_full
    return int(least <= 1 + twice_the_warps)


def stream_of(weight: Matrix, kind: Kind) -> Stream | None:
    """None where the matrix has ragged tiles, or would fill too few SMs or more than all."""
    (height, inputs), gpu = weight.values.shape, current_gpu()
    tiles, ragged = divmod(height, STREAM_ROWS * (2 if kind == "gated" else 1))
    depth, rest = divmod(inputs * weight.values.itemsize, STREAM_BYTES)
    scaled = weight.encoding != "fp8_group" or weight.scale_rows == GROUP
    if ragged or rest or not (gpu.gluon and weight.dtype.itemsize == 2 and scaled):
        return None
    if kind == "precise":  # such as a router
        splits = cdiv(depth, 2 * cdiv(depth, 2 * MOST_DEEP_SPLITS))
        return Stream(1, splits) if _is_deep(weight) and tiles * splits <= gpu.sms else None
    if weight.values.nbytes < LEAST_STREAMED_BYTES:
        return None
    # The next kernel reads every partial, so only a matrix of few rows gets more than two.
    most_splits = min(4 if tiles <= gpu.sms // 4 else 2, depth // 8) if kind == "terms" else 1
    least_programs = gpu.sms // (4 if kind == "gated" else 3)  # a gated GEMM cannot be split
    fitting = [
        Stream(groups, splits)
        for groups in (1, 2, 3)
        for splits in range(1, max(1, most_splits) + 1)
        if least_programs <= cdiv(tiles, groups) * splits <= gpu.sms
    ]
    return min(fitting, key=lambda each: (each.groups / each.splits, each.splits), default=None)


def _steps_by_teams(columns: int, depth: int, teams: int) -> int:
    """With what it costs to hand sums over, in steps of the pipeline on an H100."""
    givers = cdiv(teams, columns) - (teams % columns == 0)
    return cdiv(columns * depth, teams) + 4 + 5 * givers


def sharing_teams(tokens: int, weight: Matrix) -> int:
    """Among how many teams the pipeline cuts its steps; 0 where whole units or tiles are as fast.

    `hopper/units.py` describes teams. They pay where a last wave would be part empty.
    """
    (height, inputs), sms, tiles = weight.values.shape, current_gpu().sms, cdiv(tokens, GROUP)
    columns, depth = cdiv(height, 2 * GROUP), inputs * weight.values.itemsize // GROUP
    most = min(sms // tiles, 3 * columns)
    if not most or tokens * depth * GROUP > MOST_SHARED_BYTES:
        return 0
    steps = partial(_steps_by_teams, columns, depth)
    teams = min(most, most // columns * columns or most, key=steps)
    by_units = depth * cdiv(tiles * columns, sms)
    programs = cdiv(tokens, 64) * cdiv(height, GROUP)  # of the tiles; an SM runs two at once
    by_tiles = depth * (0.45 if programs <= sms else 0.68 * cdiv(programs, 2 * sms))
    return teams if steps(teams) < min(by_units, by_tiles) else 0


def _fills_the_pipeline(tokens: int, weight: Matrix, kind: Kind) -> bool:
    if weight.encoding == "plain":
        # cuBLAS is as fast, unless it leaves an activation to launch. More tokens take the tiles,
        # which are 2% faster a step once the GPU is at its power limit.
        enough = kind == "gated" and 2 * GROUP < tokens <= 4 * GROUP
    else:
        enough = kind != "precise" and tokens > GROUP
    if not (enough and (_suits_blocks(weight) or _suits_channels(weight, kind != "gated"))):
        return False
    units, sms = cdiv(tokens, GROUP) * cdiv(len(weight.values), 2 * GROUP), current_gpu().sms
    waves = cdiv(units, sms)
    least = 0.5 if waves == 1 and tokens > 2 * GROUP else 0.66
    return units >= waves * sms * least or sharing_teams(tokens, weight) > 0


def summed_kind(weight: Matrix, has_bias: bool) -> Kind | None:
    """The partials for a whole GEMM of few tokens that has too few rows to fill the GPU."""
    if _is_narrow(weight) and _is_deep(weight):
        return "precise"
    return "terms" if not has_bias and stream_of(weight, "terms") else None


def dense_kernel(tokens: int, weight: Matrix, kind: Kind, has_bias: bool = False) -> Kernel:
    if invariant() or weight.fresh:
        return "tiles"
    # So few rows would make a handful of tiles. Each may have an SM, and be read for every token.
    narrow = _is_narrow(weight) and weight.encoding == "plain"
    again = narrow and kind == "whole" and tokens * weight.values.nbytes <= MOST_REREAD_BYTES
    few = tokens <= MOST_STREAMED_TOKENS
    if (tokens == 1 or (again and few)) and vector_splits(weight, kind, has_bias):
        return "vectors"
    if few and not has_bias and stream_of(weight, kind):
        return "stream"
    if few and kind == "whole" and summed_kind(weight, has_bias):
        return "summed"
    piped = not (few or has_bias) and _fills_the_pipeline(tokens, weight, kind)
    return "pipeline" if piped else "tiles"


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
    return "pipeline" if _suits_blocks(weight) and units >= current_gpu().sms else "tiles"
