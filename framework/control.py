"""Operations on the engine itself. They run between two steps, on every rank."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

Memory = Literal["kv_cache", "weights"]
ExpertCounts = list[list[int]]  # [MoE layer][expert]: the tokens routed to it

# Values of `watchdog_factor`.
SLOW = 10.0
UNTIMED = float("inf")  # as long as a disk or a trainer takes; a rank's death is still noticed


class _Operation(Struct, frozen=True, tag=True):
    watchdog_factor: ClassVar[float] = 1.0  # multiplies the watchdog's limit while the ranks run it
    forgets_prefixes: ClassVar[bool] = False
    needs_expert_parallelism: ClassVar[bool] = False


class FlushCache(_Operation, frozen=True):
    forgets_prefixes = True


class Pause(_Operation, frozen=True):
    pass


class Resume(_Operation, frozen=True):
    pass


class Retract(_Operation, frozen=True):
    """Send every running request back to the queue."""


class StartProfile(_Operation, frozen=True):
    folder: str


class StopProfile(_Operation, frozen=True):
    watchdog_factor = SLOW


class CountExperts(_Operation, frozen=True):
    needs_expert_parallelism = True


class PlaceExperts(_Operation, frozen=True):
    watchdog_factor, needs_expert_parallelism = SLOW, True

    counts: ExpertCounts


class LoadAdapter(_Operation, frozen=True):
    watchdog_factor = SLOW

    id: int  # never used again, since it is part of the prefix cache's key
    path: str


class UnloadAdapter(_Operation, frozen=True):
    id: int


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # torch's name
    shape: tuple[int, ...]


class CheckWeights(_Operation, frozen=True, kw_only=True):
    """An update: a checkpoint, tensors that a trainer will broadcast, or safetensors bytes."""

    watchdog_factor = UNTIMED

    path: str = ""
    revision: str | None = None  # its commit on the hub, so that all nodes take the same
    config_overrides: dict[str, Any] = {}
    tensors: list[TensorSpec] = []
    group: str = ""  # the trainer's; without one, `tensors` are only checked
    payload: bytes = b""


class ApplyWeights(_Operation, frozen=True):
    """Write what was checked last."""

    watchdog_factor, forgets_prefixes = UNTIMED, True


class JoinTrainer(_Operation, frozen=True, kw_only=True):
    watchdog_factor = UNTIMED

    name: str
    host: str
    port: int
    first_rank: int
    size: int
    backend: Literal["nccl", "gloo"]
    seconds: float  # to wait for the trainer, when joining and for each tensor


class LeaveTrainer(_Operation, frozen=True):
    name: str


class Sleep(_Operation, frozen=True):
    watchdog_factor, forgets_prefixes = UNTIMED, True

    memory: list[Memory]


class Wake(_Operation, frozen=True):
    watchdog_factor = UNTIMED

    memory: list[Memory]


class CaptureGraphs(_Operation, frozen=True):
    watchdog_factor = SLOW


Operation = (
    FlushCache
    | Pause
    | Resume
    | Retract
    | StartProfile
    | StopProfile
    | CountExperts
    | PlaceExperts
    | LoadAdapter
    | UnloadAdapter
    | CheckWeights
    | ApplyWeights
    | JoinTrainer
    | LeaveTrainer
    | Sleep
    | Wake
    | CaptureGraphs
)
