"""Arithmetic over a model's weights: their bytes on a rank, and the splits that they allow."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from framework.architecture import (
    Architecture,
    Attention,
    Mlp,
    Moe,
    Norm,
    Projection,
    Shard,
    Vector,
)
from framework.architecture.tensors import Weight
from framework.errors import ConfigError
from framework.planner.formats import Format, Unquantized
from framework.planner.plan import ParallelPlan, Quantization

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
ONE_RANK = ParallelPlan()


def distinct_weights(architecture: Architecture) -> Iterator[tuple[Weight, Moe | None]]:
    """All weights, with a mixture's first expert standing for the rest and paired with it."""
    yield from ((weight, None) for weight in replace(architecture, blocks=()).weights())
    for block in architecture.blocks:
        if not isinstance(moe := block.branch, Moe):
            yield from ((weight, None) for weight in block.weights())
            continue
        around = (block.norm, block.output_norm, moe.router, moe.correction, moe.shared_gate)
        shared = moe.shared.weights() if moe.shared else ()
        yield from ((weight, None) for weight in (*around, *shared) if weight)
        yield from ((weight, moe) for weight in moe.expert(0).weights())


@dataclass(frozen=True)
class Layout:
    """A model's weights in one format and dtype."""

    architecture: Architecture
    quantization: Quantization
    format: type[Format]
    dtype: str

    def rank_bytes(self, parallel: ParallelPlan = ONE_RANK, stage: int = 0) -> int:
        total = 0
        for weight, moe in distinct_weights(self.architecture.stage(stage, parallel.pp)):
            if moe and parallel.whole_experts:
                total += self.bytes_of(weight, 1) * parallel.expert_slots(moe.experts)
            else:
                total += self.bytes_of(weight, parallel.layer_ranks) * (moe.experts if moe else 1)
        return total

    def bytes_of(self, weight: Weight, tp: int) -> int:
        value_bytes = DTYPE_BYTES[self.dtype]
        if isinstance(weight, Vector):
            return weight.size * DTYPE_BYTES["float32"]
        if isinstance(weight, Norm):
            return weight.size * value_bytes
        shard = Shard(0, tp)  # no rank holds more than the first
        rows, columns = len(weight.rows(shard)), len(weight.columns(shard))
        bias = rows * value_bytes if weight.bias else 0
        return self._format_of(weight).matrix_bytes(rows, columns, value_bytes) + bias

    def why_unsplittable(self, parallel: ParallelPlan) -> str | None:
        tp = parallel.layer_ranks
        shard = Shard(0, tp)
        for weight, moe in distinct_weights(self.architecture):
            if moe and parallel.whole_experts:
                if parallel.tp > moe.experts:
                    return f"is more than the {moe.experts} experts of {moe.name}"
                continue
            if not isinstance(weight, Projection) or weight.split is None:
                continue
            by_inputs = weight.split == "inputs"
            whole = weight.inputs if by_inputs else weight.outputs
            if not weight.divides(tp):
                units = f"{weight.heads} heads" if weight.heads else f"{whole} channels"
                return f"does not divide the {units} of {weight.name}"
            part = len(weight.columns(shard) if by_inputs else weight.rows(shard))
            format = self._format_of(weight)
            if part != whole and part % (
                block := format.column_block if by_inputs else format.block
            ):
                return (
                    f"cuts the {block}-wide blocks of quant={self.quantization.name}: "
                    f"a rank would hold {part} of the {whole} channels of {weight.name}"
                )
        return None

    def check_fused_parts(self) -> None:
        """Matrices that run as one product must all be quantised, or none of them."""
        if not self.quantization.skip:
            return
        patterns = [re.compile(pattern) for pattern in self.quantization.skip]
        for names in _fused_names(self.architecture):
            skipped = {any(p.fullmatch(name) for p in patterns): name for name in names}
            if len(skipped) > 1:
                raise ConfigError(
                    f"quant={self.quantization.name}: the checkpoint quantises {skipped[False]} "
                    f"but not {skipped[True]}, and they run as one product"
                )

    def _format_of(self, projection: Projection) -> type[Format]:
        return self.format if self.quantization.applies_to(projection) else Unquantized


def _fused_names(architecture: Architecture) -> Iterator[list[str]]:
    for block in architecture.blocks:
        branch: object = block.branch
        if isinstance(branch, Moe):
            experts = range(branch.experts)
            yield [f"{branch.name}.experts.{i}.{part}" for i in experts for part in branch.parts]
            branch = branch.shared
        if isinstance(branch, Attention):
            yield [projection.name for projection in branch.qkv]
        elif isinstance(branch, Mlp):
            yield [projection.name for projection in branch.gate_up]
