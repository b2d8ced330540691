"""A checkpoint's tensors, checked against an architecture before any is read."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.architecture import Architecture, DraftSpec, Projection
from framework.arithmetic import cdiv
from framework.checkpoint import fetch_metadata, fetch_weights, stored_tensors
from framework.errors import CheckpointError
from framework.planner.companions import module_files
from framework.planner.manifest.entries import CODES, GAINS, INPUT_SCALES, SCALES, Entry, grid
from framework.planner.manifest.model import Manifest
from framework.planner.storage import MX_BLOCK, NVFP4_BLOCK, IntegerForm
from framework.weights.integers import PackedIntegers
from framework.weights.joint_blocks import decode_joint_blocks
from framework.weights.source import Stored
from partita_kernels.operands import GROUP

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def map_shards(shards: list[Path]) -> Iterator[tuple[str, Tensor, str]]:
    """Every tensor as a view of its mapped file, so that only the slices in use are read."""
    for shard in shards:
        try:
            with safe_open(shard, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    yield name, file.get_tensor(name), shard.name
        except (SafetensorError, OSError) as error:
            stored_tensors(shard.parent)  # it explains the usual damage better
            raise CheckpointError(f"cannot read {shard}: {error}") from None


def map_checkpoint(
    path: str, revision: str | None, architecture: Architecture | DraftSpec
) -> Iterator[tuple[str, Tensor, str]]:
    yield from map_shards(fetch_weights(path, revision))
    for prefix, file in module_files(path, fetch_metadata(path, revision), architecture):
        yield from ((prefix + name, t, str(file)) for name, t, _ in map_shards([file]))


def _cut(whole: Tensor, rows: range, columns: range) -> Tensor:
    if whole.shape == (len(rows), len(columns)):
        return whole
    return whole[rows.start : rows.stop, columns.start : columns.stop]


def _stands_in(tensor: Tensor) -> bool:
    """Whether it is a placeholder for a tensor that a trainer will send, with no real values."""
    return not any(tensor.stride())


class CheckpointSource(Manifest[Tensor]):
    def matrix(self, projection: Projection, rows: range, columns: range) -> Stored:
        name = projection.name
        if not self.has(f"{name}.weight"):
            return Stored(torch.empty(0, len(columns)), range(0), columns, name=name)
        if form := self._integer_form(projection):
            integers, suffix = self._integers(projection, form), self._storage.integer_suffixes[1]
            scales = self._scales(f"{name}.{suffix}", rows, columns, 1)
            scales = scales.T if integers.codes.transposed else scales
            stored = Stored(integers.codes.words, rows, columns, scales, name=name)
            return stored._replace(block=(1, form.group or projection.inputs), integers=integers)
        whole = self._entries[self._spelt(name, CODES)].tensor
        if whole.dtype in FLOAT_TYPES:
            return Stored(_cut(whole, rows, columns), rows, columns, name=name)
        fp4, microscaled = self._is_fp4(projection), self._is_microscaled(projection)
        group = MX_BLOCK if microscaled else NVFP4_BLOCK if fp4 else 1
        scales = self._scales(self._spelt(name, SCALES), rows, columns, group)
        gain, held = 1.0, columns
        if fp4:
            whole, held = whole.view(torch.uint8), range(columns.start // 2, cdiv(columns.stop, 2))
        if group > 1:
            block, gain = (1, group), 1.0 if microscaled else self._factor(self._spelt(name, GAINS))
        elif self._block_scales and scales.shape == grid(projection):
            block = (GROUP, GROUP)
        else:
            block = (projection.outputs // scales.numel(), projection.inputs)
            scales = scales.view(-1, 1)
        values = _cut(whole, rows, held)
        return Stored(values, rows, columns, scales, block, gain, name, *self._calibration(name))

    def vector(self, name: str, size: int) -> Tensor:
        return self._entries[name].tensor

    @property
    def entries(self) -> Mapping[str, Entry[Tensor]]:
        return self._entries

    def _integers(self, projection: Projection, form: IntegerForm) -> PackedIntegers:
        codes, _, zeros, groups = (
            self._entries[name].tensor if name in self._entries else None
            for name in self._integer_names(projection)
        )
        assert codes is not None
        integers = PackedIntegers.packed_by(self._storage.packer, form.bits, codes, zeros)
        if groups is None:
            return integers
        adjacent = torch.arange(projection.inputs) // (form.group or projection.inputs)
        scattered = not torch.equal(groups.cpu().long(), adjacent)
        return integers._replace(groups=groups) if scattered else integers

    def _check_integers(self, projection: Projection, form: IntegerForm) -> None:
        """A config that misstates the packing would otherwise give a model that is nearly right."""
        integers, forms = self._integers(projection, form), self._storage.integers
        *_, zeros, groups = self._integer_names(projection)
        count = cdiv(projection.inputs, form.group or projection.inputs)
        if integers.groups is not None and not _stands_in(integers.groups):
            label = self._entries[groups].label
            if not 0 <= integers.groups.min() <= integers.groups.max() < count:
                raise CheckpointError(f"{label} names a group that its {count} scales lack")
            if not any(each.act_order for each in forms):
                raise CheckpointError(
                    f"{label} scatters its groups, but config.json has no act order"
                )
        if integers.zeros and not any(each.asymmetric for each in forms):
            tensor = self._entries[zeros].tensor
            first = integers.zero_points(range(1), count, tensor.device)
            if not _stands_in(tensor) and (first != integers.middle).any():
                raise CheckpointError(
                    f"{self._entries[zeros].label} is not symmetric in the layout that config.json "
                    f"names, {self._storage.packer}"
                )

    def _check_no_bias(self, name: str) -> None:
        bias, label = self._entries[name]
        if not _stands_in(bias) and bias.any():
            raise CheckpointError(f"{label} is not zero, and the model has no bias there")

    def _scales(self, name: str, rows: range, columns: range, group: int) -> Tensor:
        scales, label = self._entries[name]
        if group > 1:  # these are many, so a rank reads only its own
            own = _cut(scales, rows, range(columns.start // group, cdiv(columns.stop, group)))
            least_invalid = 0x7F if group == NVFP4_BLOCK else 0xFF  # NaN, and then negatives
            valid = own.view(torch.uint8).max().item() < least_invalid
            scales = scales if group == NVFP4_BLOCK else scales.view(torch.float8_e8m0fnu)
        else:
            if scales.itemsize == 1:  # bare exponents
                scales = scales.view(torch.float8_e8m0fnu).float()
            valid = math.isfinite(scales.sum(dtype=torch.float32))
        if not valid:
            raise CheckpointError(f"{label} holds a scale that is NaN or out of range")
        return scales

    def _number(self, name: str) -> float:
        tensor, label = self._entry(name)
        if tensor.numel() != 1:
            self._misshapen(name, (1,))
        if not math.isfinite(value := tensor.item()):
            raise CheckpointError(f"{label} holds a scale that is NaN or out of range")
        return value

    def _factor(self, name: str) -> float:
        """compressed-tensors' global scales divide, and all others multiply."""
        value = self._number(name)
        if not name.endswith("global_scale"):
            return value
        if value == 0:
            raise CheckpointError(f"{self._entries[name].label} is zero, and it must divide")
        return 1 / value

    def _calibration(self, module: str) -> tuple[float | None, float]:
        name, zero_point = self._spelt(module, INPUT_SCALES), f"{module}.input_zero_point"
        if name not in self._entries or (scale := self._factor(name)) <= 0:
            return None, 0.0  # an expert that calibration never reached has a scale of zero
        return scale, self._number(zero_point) if zero_point in self._entries else 0.0

    def _dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def _pieces(
        self, stack: Tensor, parts: int, interleaved: bool = False
    ) -> Iterable[Sequence[Tensor]]:
        if interleaved:
            return ([matrix[part::parts] for part in range(parts)] for matrix in stack)
        return (matrix.chunk(parts) for matrix in stack)

    def _transposed(self, stack: Tensor) -> Tensor:
        return stack.mT

    def _decode_joint(self, codes: list[Tensor], scales: list[Tensor], heads: int) -> list[Tensor]:
        return decode_joint_blocks(codes, scales, heads)

    def _joined(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(-2)

    def _check_gain(self, name: str) -> None:
        self._factor(name)

    def _check_symmetric(self, name: str) -> None:
        zero_points, label = self._entries[name]
        if zero_points.float().any():
            raise CheckpointError(f"{label} is not zero, and weights must be symmetric")

    def _check_tied(self, embedding: str, head: str) -> None:
        (first, _), (second, label) = self._entries[embedding], self._entries[head]
        if first.dtype not in FLOAT_TYPES or second.dtype not in FLOAT_TYPES:
            return  # a quantised copy
        narrower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        if not torch.equal(first.to(narrower), second.to(narrower)):
            raise CheckpointError(
                f"{label} differs from the embedding, though config.json ties them; to use it, "
                "add model.config_overrides.tie_word_embeddings=false"
            )
