"""LoRA adapters before their tensors are read: where they may apply, and PEFT's config."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.architecture import Architecture, Projection, Shard
from framework.arithmetic import round_up
from framework.checkpoint import read_json
from framework.errors import CheckpointError, ConfigError
from framework.planner.plan import LoraPlan

RANK_STEP = 16  # slots have room for a multiple of this
WEIGHTS_FILE = "adapter_model.safetensors"
# Each of these, if set, changes the output in a way that plain LoRA GEMMs do not.
UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)
CHANGES_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")  # ways to initialise an adapter


def adaptable(architecture: Architecture) -> Iterator[Projection]:
    for block in architecture.blocks:
        yield from block.branch.adaptable()


def slot_rank(plan: LoraPlan) -> int:
    return round_up(plan.max_rank, RANK_STEP)


def slot_values(plan: LoraPlan, architecture: Architecture, shard: Shard) -> int:
    """The values that all slots hold on one rank."""
    sides = sum(
        len(rows) + len(projection.columns(shard))
        for projection in adaptable(architecture)
        for rows in projection.pieces(shard)
    )
    return plan.slots * slot_rank(plan) * sides


@dataclass(frozen=True)
class AdapterConfig:
    values: dict[str, Any]

    @classmethod
    def read(cls, path: str, max_rank: int) -> "AdapterConfig":
        file = Path(path, "adapter_config.json")
        if not file.is_file():
            raise ConfigError(f"{path} has no adapter_config.json; use a folder saved by PEFT")
        if not Path(path, WEIGHTS_FILE).is_file():
            raise ConfigError(f"{path} has no {WEIGHTS_FILE}; save it with safe_serialization=True")
        values = {key: value for key, value in read_json(file).items() if value is not None}
        if values.get("peft_type", "LORA") != "LORA":
            raise ConfigError(f"{file} has peft_type={values['peft_type']}, and only LORA applies")
        changed = [key for key in UNSUPPORTED if values.get(key)]
        if changed := changed + ["bias"] * (values.get("bias", "none") != "none"):
            raise ConfigError(
                f"{file} sets {changed[0]}, which is not applied; merge this adapter into the model"
            )
        if str(method := values.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
            raise ConfigError(
                f"{file} has init_lora_weights={method}, so it needs changed base weights; "
                "merge it into those, or convert it to a plain LoRA adapter with PEFT"
            )
        try:
            ranks = [values["r"], *values.get("rank_pattern", {}).values()]
            alphas = [values["lora_alpha"], *values.get("alpha_pattern", {}).values()]
            for pattern in (*values.get("rank_pattern", {}), *values.get("alpha_pattern", {})):
                re.compile(pattern)
            if not all(type(r) is int and r > 0 for r in ranks) or not math.isfinite(sum(alphas)):
                raise TypeError("a rank or an alpha is out of range")
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise CheckpointError(f"{file} needs a sound r and lora_alpha ({error})") from None
        if max(ranks) > max_rank:
            raise ConfigError(f"{path} has the rank {max(ranks)}; use lora.max_rank={max(ranks)}")
        return cls(values)

    def rank(self, module: str) -> int:
        return int(self._for(module, "rank_pattern", "r"))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._for(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def _for(self, module: str, patterns: str, usual: str) -> float:
        for pattern, value in self.values.get(patterns, {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        return float(self.values[usual])
