"""Arithmetic over a model's weights: their bytes on a rank, and the splits that they allow."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from framework.architecture import Architecture, Moe, Norm, Projection, Shard, Vector
from framework.errors import ConfigError
from framework.planner.formats import Format, Unquantized
from framework.planner.plan import PLAIN, UNQUANTIZED, ParallelPlan, Quantization
from framework.spec.tensors import DTYPE_BYTES, TableShard, Weight

ONE_RANK = ParallelPlan()


def distinct_weights(architecture: Architecture) -> Iterator[tuple[Weight, Moe | None]]:
    """All weights, with a MoE layer's first expert standing for the rest and paired with it."""
    yield from ((weight, None) for weight in replace(architecture, blocks=()).weights())
    for block in architecture.blocks:
        yield from ((weight, None) for weight in block.own_weights())
        yield from block.branch.distinct_weights()


@dataclass(frozen=True)
class Layout:
    """A model's weights in their formats and dtype."""

    architecture: Architecture
    quantization: Quantization
    formats: Mapping[str, type[Format]]  # by `Backend.key`
    dtype: str

    def rank_bytes(self, parallel: ParallelPlan = ONE_RANK, stage: int = 0) -> int:
        total = 0
        for weight, moe in distinct_weights(self.architecture.stage(stage, parallel.pp)):
            if moe and parallel.expert_parallel:
                total += self.bytes_of(weight, 1) * parallel.expert_slots(moe.experts)
            else:
                total += self.bytes_of(weight, parallel.layer_ranks) * (moe.experts if moe else 1)
        return total

    def bytes_of(self, weight: Weight, tp: int) -> int:
        value_bytes = DTYPE_BYTES[self.dtype]
        if isinstance(weight, Vector) and weight.dims is not None:
            return math.prod(weight.dims) * (DTYPE_BYTES["float32"] if weight.wide else value_bytes)
        if isinstance(weight, Vector):
            held = sum(map(len, weight.pieces(Shard(0, tp))))
            return held * weight.held_taps * (8 if weight.wide else DTYPE_BYTES["float32"])
        if isinstance(weight, Norm):
            return weight.size * value_bytes
        shard = Shard(0, tp)  # no rank holds more than the first
        rows, columns = len(weight.rows(shard)), len(weight.columns(shard))
        if isinstance(weight, TableShard) and self.quantization.rounds(weight):
            return rows * (columns + DTYPE_BYTES["float32"])
        bias = rows * value_bytes if weight.bias else 0
        return self.format_of(weight).part_bytes(rows, columns, weight.inputs, value_bytes) + bias

    def widened_bytes(self, tp: int) -> int:
        """The largest dense matrix that a step dequantises whole, doubled for a fused pair."""
        sizes = (
            len(weight.rows(Shard(0, tp))) * len(weight.columns(Shard(0, tp)))
            for weight, moe in distinct_weights(self.architecture)
            if isinstance(weight, Projection) and not moe and self.format_of(weight).widens
            if weight.split != "vocabulary"  # a head takes its tokens a few at a time
        )
        return 2 * max(sizes, default=0) * DTYPE_BYTES[self.dtype]

    def why_unsplittable(self, parallel: ParallelPlan) -> str | None:
        tp = parallel.layer_ranks
        shard = Shard(0, tp)
        for weight, moe in distinct_weights(self.architecture):
            if moe and parallel.expert_parallel:
                if parallel.tp > moe.experts:
                    return f"is more than the {moe.experts} experts of {moe.name}"
                continue
            if not isinstance(weight, Projection) or weight.split in (None, "vocabulary"):
                continue
            by_inputs = weight.split == "inputs"
            whole = weight.inputs if by_inputs else weight.outputs
            if not weight.divides(tp):
                units = f"{weight.heads} heads" if weight.heads else f"{whole} channels"
                return f"does not divide the {units} of {weight.name}"
            part = len(weight.columns(shard) if by_inputs else weight.rows(shard))
            if weight.sections:
                whole, part = weight.sections[0], weight.sections[0] // tp
            format = self.format_of(weight)
            block = format.column_block if by_inputs else format.block
            if part != whole and part % block:
                return (
                    f"cuts the {block}-wide blocks of "
                    f"quant={self.quantization.format_of(weight).name}: "
                    f"a rank would hold {part} of the {whole} channels of {weight.name}"
                )
        return None

    def check_fused_parts(self) -> None:
        """Matrices that run as one GEMM must have one format."""
        quantization = self.quantization
        if not (quantization.skip or quantization.modules or quantization.mixed):
            return
        for block in self.architecture.blocks:
            for names in block.branch.fused():
                formats = {name: quantization.format_named(name) for name in names}
                found = {format.key: name for name, format in formats.items()}
                if len(found) == 1 or (block.branch.may_mix_formats and not quantization.modules):
                    continue
                both = " and ".join(f"{name} in {formats[name].name}" for name in found.values())
                if quantization.modules:
                    raise ConfigError(f"quant.modules would hold {both}, but they run as one GEMM")
                stored = f"holds {both}, in different forms"
                if plain := found.pop(PLAIN.key, None):
                    stored = f"quantises {found.popitem()[1]} but not {plain}"
                raise ConfigError(
                    f"quant={quantization.name}: the checkpoint {stored}, and they run as one GEMM"
                )

    def format_of(self, projection: Projection) -> type[Format]:
        format = self.quantization.format_of(projection)
        return Unquantized if format.name == UNQUANTIZED else self.formats[format.key]
