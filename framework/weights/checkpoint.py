"""A checkpoint's tensors, checked against an architecture before any is read."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.architecture import Architecture, Moe, Norm, Projection
from framework.errors import CheckpointError
from framework.weights.source import Stored
from kernels.operands import CODE_TYPES, GROUP

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both multiply
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
HARMLESS = (
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r".*\.(input_scale|[qkv]_scale|kv_scale)",  # we scale activations as they come
)


class _Entry(NamedTuple):
    tensor: Tensor
    label: str  # its name on disk, and its file


def map_shards(shards: list[Path]) -> Iterator[tuple[str, Tensor, str]]:
    """Every tensor as a view of its mapped file, so that only the slices in use are read."""
    for shard in shards:
        try:
            with safe_open(shard, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    yield name, file.get_tensor(name), shard.name
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {shard}: {error}") from None


class CheckpointSource:
    def __init__(
        self,
        architecture: Architecture,
        tensors: Iterator[tuple[str, Tensor, str]],
        block_scales: bool,
    ) -> None:
        self._block_scales = block_scales
        self._entries: dict[str, _Entry] = {}
        for stored_name, tensor, origin in tensors:
            name = stored_name
            for other, ours in architecture.renames:
                name = name.replace(other, ours)
            self._entries[name] = _Entry(tensor, f"{stored_name} in {origin}")
        for mixture in architecture.mixtures:
            self._unstack(mixture)
        self._check(architecture)

    def matrix(self, projection: Projection, rows: range, columns: range) -> Stored:
        whole = self._entries[f"{projection.name}.weight"].tensor
        values = whole[rows.start : rows.stop, columns.start : columns.stop]
        if whole.dtype in FLOAT_TYPES:
            return Stored(values, rows, columns)
        entry = self._entries[self._scale_name(projection)]
        scales = entry.tensor
        if scales.dtype == torch.uint8:  # bare exponents
            scales = torch.exp2(scales.float() - 127)
        if not scales.float().isfinite().all():
            raise CheckpointError(f"{entry.label} holds a scale that is NaN or infinite")
        if self._block_scales:
            return Stored(values, rows, columns, scales, (GROUP, GROUP))
        block = (projection.outputs // scales.numel(), projection.inputs)
        return Stored(values, rows, columns, scales.reshape(-1, 1), block)

    def vector(self, name: str, size: int) -> Tensor:
        return self._entries[name].tensor

    def _scale_name(self, projection: Projection) -> str:
        names = [f"{projection.name}.{suffix}" for suffix in SCALE_NAMES]
        return next((name for name in names if name in self._entries), names[self._block_scales])

    def _unstack(self, mixture: Moe) -> None:
        """Give each expert's matrices their own names, where all are stored as one tensor."""
        hidden, width = mixture.hidden, mixture.width
        names = [f"{mixture.name}.{name}" for name in mixture.stacked_names]
        if not any(name in self._entries for name in names):
            first = f"{mixture.expert(0).down.name}.weight"
            if not any(name.startswith(f"{mixture.name}.experts.") for name in self._entries):
                raise CheckpointError(
                    f"the checkpoint lacks {first}, or {names[1]} for all experts"
                )
            return
        self._expect(names[0], (mixture.experts, 2 * width, hidden))
        self._expect(names[1], (mixture.experts, hidden, width))
        gate_up, down = (self._entries.pop(name) for name in names)
        for index in range(mixture.experts):
            expert = mixture.expert(index)
            for projection, half in zip(
                expert.gate_up, gate_up.tensor[index].chunk(2), strict=True
            ):
                self._entries[f"{projection.name}.weight"] = _Entry(half, gate_up.label)
            self._entries[f"{expert.down.name}.weight"] = _Entry(down.tensor[index], down.label)

    def _check(self, architecture: Architecture) -> None:
        expected: set[str] = set()
        for weight in architecture.weights():
            if isinstance(weight, Projection):
                expected.update(self._check_projection(weight))
            else:
                name = f"{weight.name}.weight" if isinstance(weight, Norm) else weight.name
                expected.add(self._expect(name, (weight.size,)))
        tied = (r"lm_head\.weight",) if architecture.tied_head else ()
        harmless = re.compile("|".join((*HARMLESS, *architecture.unused, *tied)))
        extra = sorted(n for n in self._entries.keys() - expected if not harmless.fullmatch(n))
        if extra:
            others = f", and {len(extra) - 1} more," if len(extra) > 1 else ""
            raise CheckpointError(
                f"{self._entries[extra[0]].label}{others} has no place in the model "
                "that config.json describes"
            )

    def _check_projection(self, projection: Projection) -> Iterator[str]:
        outputs, inputs = projection.outputs, projection.inputs
        name = self._expect(f"{projection.name}.weight", (outputs, inputs), quantized=True)
        yield name
        if projection.bias:
            yield self._expect(f"{projection.name}.bias", (outputs,))
        if self._entries[name].tensor.dtype in FLOAT_TYPES:
            return
        name = self._scale_name(projection)
        grid = (-(-outputs // GROUP), -(-inputs // GROUP))
        shapes = [grid] if self._block_scales else [(outputs, 1), (outputs,), (1,), (), (1, 1)]
        if tuple(self._entry(name).tensor.shape) not in shapes:
            self._misshapen(name, shapes[0])
        yield name

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        return self._entries[name]

    def _expect(self, name: str, shape: tuple[int, ...], quantized: bool = False) -> str:
        tensor, label = self._entry(name)
        if tensor.shape != shape:
            self._misshapen(name, shape)
        if tensor.dtype not in (*FLOAT_TYPES, *(CODE_TYPES.values() if quantized else ())):
            raise CheckpointError(
                f"{label} has the type {tensor.dtype}, which we cannot read there"
            )
        return name

    def _misshapen(self, name: str, shape: tuple[int, ...]) -> NoReturn:
        tensor, label = self._entries[name]
        raise CheckpointError(
            f"{label} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        )
