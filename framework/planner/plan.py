"""The planner's verdict: everything that a rank needs, with no "auto" left and no secrets."""

import pkgutil
import re
from typing import Any, Literal

from msgspec import Struct

from framework.architecture import Architecture, ModelConfig, Projection

UNQUANTIZED = "none"


class Checkpoint(Struct, frozen=True, kw_only=True):
    path: str  # an absolute folder, or a hub id
    revision: str | None = None
    random_weights: bool = False
    family: str  # dotted name of the function that describes this architecture
    config: dict[str, Any]  # config.json, with the user's overrides

    def architecture(self) -> Architecture:
        described: Architecture = pkgutil.resolve_name(self.family)(ModelConfig(self.config))
        return described


class Quantization(Struct, frozen=True, kw_only=True):
    name: str = UNQUANTIZED  # the format in memory
    target: str = "framework.quant.unquantized.Unquantized"
    stored: str = UNQUANTIZED  # the format on disk
    skip: tuple[str, ...] = ()  # regular expressions, each for a whole module name

    def applies_to(self, projection: Projection) -> bool:
        if self.name == UNQUANTIZED or not projection.quantizable:
            return False
        return not any(re.fullmatch(pattern, projection.name) for pattern in self.skip)


class Backend(Struct, frozen=True):
    name: str
    target: str  # dotted name of the implementation, imported by the ranks alone


class CachePlan(Struct, frozen=True, kw_only=True):
    reuse_prefixes: bool
    fp8: bool = False  # otherwise keys and values have the model's dtype
    page_size: int
    pool_tokens: int | None  # whole pages; None takes what `memory_fraction` leaves on a GPU


class SchedulerPlan(Struct, frozen=True, kw_only=True):
    max_batch_tokens: int
    max_running: int  # at most max_batch_tokens
    watchdog_seconds: float


class Plan(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    served_name: str
    max_len: int
    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16", "float16"]
    memory_fraction: float
    seed: int
    cache_dir: str
    cuda_graphs: bool
    quantization: Quantization
    ops: Backend  # norms, rope, activations and dense products
    attention: Backend
    moe: Backend
    sampler: Backend
    cache: CachePlan
    scheduler: SchedulerPlan
    tp: int = 1
    reasons: dict[str, str] = {}  # by config key: why each choice was made
