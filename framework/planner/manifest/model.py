"""Every tensor of a model, and no other."""

import re
from collections.abc import Iterable

from framework.architecture import Architecture, Attention, DraftSpec, Norm, Projection
from framework.errors import CheckpointError
from framework.planner.manifest.entries import (
    FLOAT_TYPES,
    GAINS,
    INPUT_SCALES,
    SCALES,
    Entry,
    T,
)
from framework.planner.manifest.joined import JoinedEntries
from framework.planner.manifest.matrices import MatrixEntries
from framework.planner.storage import Storage
from framework.planner.weights import distinct_weights
from framework.spec.tensors import TableShard, tensor_names
from framework.spec.wrappers import foreign_prefixes, usual_name

HARMLESS = (
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r".*\.(input(_global)?_scale|[qkv]_scale|kv_scale|(input|[qkv])_zero_point|weight_shape)",
    r".*[._]activation_scale",
)


class Manifest(JoinedEntries[T], MatrixEntries[T]):
    """Tensors under the family's names. A `partial` one holds any of them, each with its scales."""

    def __init__(
        self,
        architecture: Architecture | DraftSpec,
        tensors: Iterable[tuple[str, T, str]],
        storage: Storage,
        partial: bool = False,
    ) -> None:
        super().__init__(storage, partial)
        prefixes, weights = [], []
        if isinstance(architecture, Architecture):
            weights = [weight for weight, _ in distinct_weights(architecture)]
            prefixes = foreign_prefixes(weight.name for weight in weights)
        unused = re.compile("|".join(architecture.unused))
        for stored_name, tensor, origin in tensors:
            name = stored_name
            for other, ours in architecture.renames:
                name = name.replace(other, ours)
            if not unused.fullmatch(name):
                name = usual_name(name, prefixes)
            self._entries[name] = Entry(tensor, f"{stored_name} in {origin}")
        self._share_scales([weight for weight in weights if isinstance(weight, TableShard)])
        for moe in architecture.moe_layers:
            self._unstack(moe)
        for attention in architecture.attentions if isinstance(architecture, Architecture) else ():
            if self._block_scales and isinstance(attention, Attention) and attention.value_dim:
                self._part_joint_blocks(attention)
        self._check(architecture)

    def _check_tied(self, embedding: str, head: str) -> None:
        """It needs the tensors' values, so only the loader implements it."""

    def _check(self, architecture: Architecture | DraftSpec) -> None:
        expected: set[str] = set()
        for weight in architecture.weights():
            if self._partial and not any(map(self.has, tensor_names(weight))):
                continue
            if isinstance(weight, Projection):
                expected.update(self._check_projection(weight))
            elif isinstance(weight, Norm):
                expected.add(self._expect(f"{weight.name}.weight", (weight.size,)))
            else:
                types = ("int64", "int32") if weight.integers else FLOAT_TYPES
                expected.add(self._expect(weight.name, weight.shape, types))
        tied = (r"lm_head\.weight.*",) if architecture.tied_head else ()
        if isinstance(architecture, Architecture) and tied:
            pair = f"{architecture.embedding.name}.weight", "lm_head.weight"
            if all(name in self._entries for name in pair):
                self._check_tied(*pair)
        harmless = re.compile("|".join((*HARMLESS, *architecture.unused, *tied)))
        extra = sorted(n for n in self._entries.keys() - expected if not harmless.fullmatch(n))
        for name, (_, label) in self._entries.items() if self._partial else ():
            module, _, suffix = name.rpartition(".")
            companions = (*SCALES, *GAINS, *INPUT_SCALES, *self._storage.integer_suffixes[1:])
            if suffix in companions and not self.has(f"{module}.weight"):
                raise CheckpointError(f"{label} must come in one call with {module}.weight")
        if extra:
            others = f", and {len(extra) - 1} more," if len(extra) > 1 else ""
            raise CheckpointError(
                f"{self._entries[extra[0]].label}{others} has no place in the model "
                "that config.json describes"
            )
