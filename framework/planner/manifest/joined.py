"""Parting the tensors that hold several matrices, so that each matrix has its own entries."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle

from framework.architecture import Attention, Moe, Projection
from framework.arithmetic import cdiv
from framework.errors import CheckpointError
from framework.planner.manifest.entries import (
    EXPONENT_TYPES,
    FLOAT_TYPES,
    MATRIX_TYPES,
    Entries,
    Entry,
    T,
    grid,
)
from framework.planner.storage import FP8_BLOCK, MX_BLOCK
from framework.spec.tensors import TableShard


class JoinedEntries(Entries[T]):
    def _pieces(self, stack: T, parts: int, interleaved: bool = False) -> Iterable[Sequence[T]]:
        """For each expert of a stack, its rows in so many equal parts, which may take turns."""
        raise NotImplementedError

    def _transposed(self, stack: T) -> T:
        raise NotImplementedError

    def _decode_joint(self, codes: list[T], scales: list[T], heads: int) -> list[T]:
        raise NotImplementedError

    def _joined(self, blocks: T) -> T:
        """With its last two axes as one."""
        raise NotImplementedError

    def _unstack(self, moe: Moe) -> None:
        """Give each expert's matrices their own names, where all are stored as one tensor."""
        names = [f"{moe.name}.{name}" for name in moe.stacked_names]
        if not any(
            name + end in self._entries for name in names for end in ("", "_bias", "_blocks")
        ):
            first = f"{moe.expert(0).down.name}.weight"
            prefix = f"{moe.name}.experts."
            if not (self._partial or any(name.startswith(prefix) for name in self._entries)):
                raise CheckpointError(
                    f"the checkpoint lacks {first}, or {names[1]} for all experts"
                )
            return
        experts = [moe.expert(index) for index in range(moe.experts)]
        hidden, width = experts[0].hidden, moe.width
        shapes = (len(experts[0].gate_up) * width, hidden), (hidden, width)
        parts: list[list[tuple[Projection, ...]]]
        parts = [[expert.gate_up for expert in experts], [(expert.down,) for expert in experts]]
        for name, shape, projections in zip(names, shapes, parts, strict=True):
            for suffix, stack in self._stacks(moe, name, shape).items():
                tensor, label = self._entries.pop(stack)
                count = min(len(projections[0]), tensor.shape[1])  # one scale may serve both halves
                pieces = self._pieces(tensor, count, moe.stacked_interleaved)
                for fused, own in zip(projections, pieces, strict=True):
                    for projection, rows in zip(fused, cycle(own)):
                        self._entries[f"{projection.name}.{suffix}"] = Entry(rows, label)

    def _stacks(self, moe: Moe, name: str, shape: tuple[int, int]) -> dict[str, str]:
        """The stack `name` and those that go with it, by the suffixes of one expert's tensors."""
        stacks, (rows, columns) = {}, shape
        if moe.bias and (f"{name}_bias" in self._entries or not self._partial):
            stacks["bias"] = self._expect(f"{name}_bias", (moe.experts, rows))
        if (codes := f"{name}_blocks") in self._entries:  # MXFP4, as gpt-oss has it
            groups = (moe.experts, rows, cdiv(columns, MX_BLOCK))
            tensor, label = self._entries[self._expect(codes, (*groups, MX_BLOCK // 2), ("uint8",))]
            self._entries[codes] = Entry(self._joined(tensor), label)
            exponents = self._expect(f"{name}_scales", groups, EXPONENT_TYPES)
            return stacks | {"weight": codes, "weight_scale": exponents}
        if self._partial and name not in self._entries:
            return stacks
        if (transposed := moe.stacked_transposed) is None and (entry := self._entries.get(name)):
            transposed = tuple(entry.tensor.shape[1:]) == (columns, rows) != shape
        if transposed:
            tensor, label = self._entries[self._expect(name, (moe.experts, columns, rows))]
            self._entries[name] = Entry(self._transposed(tensor), label)
        stacks["weight"] = self._expect(name, (moe.experts, *shape), MATRIX_TYPES)
        if self._dtype(self._entries[name].tensor) in FLOAT_TYPES:
            return stacks
        if (scales := f"{name}_scale_inv") in self._entries:
            blocks = [cdiv(size, FP8_BLOCK) if self._block_scales else 1 for size in shape]
            return stacks | {"weight_scale_inv": self._expect(scales, (moe.experts, *blocks))}
        if "mxfp8" in self._storage.formats:
            groups = (moe.experts, rows, cdiv(columns, MX_BLOCK))
            return stacks | {"weight_scale": self._expect(f"{name}_scale", groups, EXPONENT_TYPES)}
        return stacks | {"weight_scale": self._expect(f"{name}_scale", (moe.experts, rows, 1))}

    def _share_scales(self, shards: list[TableShard]) -> None:
        """Give each shard of a table the scale that is stored once for all of them."""
        present = [shard for shard in shards if self.has(f"{shard.name}.weight")]
        names = {f"{shard.table}.weight_scale" for shard in present} & self._entries.keys()
        shared = {name: self._entries.pop(name) for name in names}
        for shard in present:
            if entry := shared.get(f"{shard.table}.weight_scale"):
                self._entries[f"{shard.name}.weight_scale"] = entry

    def _part_joint_blocks(self, attention: Attention) -> None:
        """Where each head's key and value share blocks, the keys have more scales than usual."""
        (_, *parts), heads = attention.qkv, attention.kv_heads
        ends = [cdiv(n // heads, FP8_BLOCK) for n in accumulate(p.outputs for p in parts)]
        entry = self._entries.get(f"{parts[0].name}.weight_scale_inv")
        usual, columns = grid(parts[0])
        if not (entry and tuple(entry.tensor.shape[:1]) == (heads * ends[0],) != (usual,)):
            return
        names, scales = [f"{part.name}.weight" for part in parts], []
        for name, part, blocks in zip(names, parts, (ends[0], ends[1] - ends[0]), strict=True):
            self._expect(name, (part.outputs, part.inputs), ("float8_e4m3fn",))
            own = self._expect(f"{name}_scale_inv", (heads * blocks, columns))
            scales.append(self._entries.pop(own).tensor)
        decoded = self._decode_joint([self._entries[name].tensor for name in names], scales, heads)
        for name, tensor in zip(names, decoded, strict=True):
            self._entries[name] = Entry(tensor, self._entries[name].label)
