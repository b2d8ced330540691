"""What a trainer does to a running engine: weight updates, sleep and wake, one at a time."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

from msgspec import structs

from framework.checkpoint import fetch_newest
from framework.control import (
    ApplyWeights,
    CaptureGraphs,
    CheckWeights,
    JoinTrainer,
    LeaveTrainer,
    Memory,
    Sleep,
    TensorSpec,
    Wake,
)
from framework.errors import PartitaError
from framework.frontend.errors import CallError, RequestError, Unavailable, shown
from framework.frontend.frontend import Frontend
from framework.frontend.threads import in_daemon_thread
from framework.planner.plan import Plan
from framework.protocol import Reply
from framework.spec.tensors import tensor_names

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
ALL_MEMORY: tuple[Memory, ...] = get_args(Memory)


class Updated(NamedTuple):
    paused_requests: int
    transfer_seconds: float
    apply_seconds: float


def _in_turn(
    method: Callable[Concatenate["Training", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Training", P], Coroutine[Any, Any, T]]:
    """Make a method run alone, and to its end even if its caller is cancelled."""

    @functools.wraps(method)
    async def shielded(self: "Training", /, *arguments: P.args, **options: P.kwargs) -> T:
        async def run() -> T:
            async with self._turn:
                try:
                    return await method(self, *arguments, **options)
                finally:
                    await self._settle()

        return await asyncio.shield(run())

    return shielded


class Training:
    def __init__(self, frontend: Frontend, plan: Plan, config_overrides: dict[str, Any]) -> None:
        self._frontend, self._plan, self._overrides = frontend, plan, config_overrides
        self.model_path = plan.checkpoint.path
        self.asleep: set[Memory] = set()
        self._turn = asyncio.Lock()
        self._groups: set[str] = set()
        self._updates = 0
        self._buckets: int | None = None  # written since `begin`; None outside an update
        self._stale: set[str] = set()  # tensors that have not been written since an update failed

    @_in_turn
    async def begin(self, abort: bool = False) -> None:
        """No request runs until `end`, so none sees some buckets without the others."""
        await self._halt(abort)
        self._buckets = self._buckets or 0

    @_in_turn
    async def end(self, version: str | None = None) -> None:
        begun, self._buckets = self._buckets is not None, None
        if self._stale:
            raise CallError(self._why_stale(), 400)
        if not begun:
            raise CallError("no update has begun; call /begin_weight_update first", 400)
        if version is not None:
            self._frontend.set_weight_version(version)

    @_in_turn
    async def abandon(self) -> None:
        """End an update whose other buckets will not come."""
        if self._buckets:
            self._mark_stale()
        self._buckets = None

    @_in_turn
    async def check(self, tensors: list[TensorSpec]) -> None:
        await self._check(CheckWeights(tensors=tensors))

    @_in_turn
    async def from_disk(self, path: str, version: str | None, abort: bool = False) -> Updated:
        if not path or "\0" in path:
            raise RequestError("model_path", "is not a path")
        try:
            # Requests go on during a download.
            revision = await self._frontend.unless_closed(in_daemon_thread(fetch_newest, path))
        except Unavailable:
            raise
        except (PartitaError, OSError) as error:
            raise RequestError("model_path", str(error).replace("model.path=", "")) from None
        update = CheckWeights(path=path, revision=revision, config_overrides=self._overrides)
        updated = await self._apply(await self._check(update), version, abort)
        self.model_path = path
        return updated

    @_in_turn
    async def from_bytes(self, data: bytes, version: str | None, abort: bool = False) -> Updated:
        return await self._apply(await self._check(CheckWeights(), data), version, abort)

    @_in_turn
    async def from_group(
        self, group: str, tensors: list[TensorSpec], version: str | None, abort: bool = False
    ) -> Updated:
        self._check_joined(group)
        checked = await self._check(CheckWeights(tensors=tensors, group=group))
        try:
            return await self._apply(checked, version, abort)
        except CallError:
            await self._leave(group)  # its members no longer agree on the next broadcast
            raise

    @_in_turn
    async def join(self, group: JoinTrainer) -> None:
        ranks = self._plan.parallel.ranks
        if group.backend == "nccl" and self._plan.device != "cuda":
            raise RequestError("backend", "nccl needs a GPU, and the model is on the CPU; use gloo")
        if group.size < group.first_rank + ranks:
            problem = f"must be at least {group.first_rank + ranks}: rank_offset and {ranks} ranks"
            raise RequestError("world_size", problem)
        try:
            await self._frontend.control(group)
        except CallError:
            await self._leave(group.name)
            raise
        self._groups.add(group.name)

    @_in_turn
    async def leave(self, group: str) -> None:
        self._check_joined(group)
        await self._leave(group)

    @_in_turn
    async def sleep(self, memory: Iterable[Memory]) -> None:
        if self._plan.encoder:
            raise CallError("an encoder has no sleep: it holds no cache to give back", 400)
        if wanted := set(memory) - self.asleep:
            self.asleep |= wanted  # also if a rank refuses, since waking mends any state
            self._frontend.refusal = self._why_refusing()
            await self._frontend.halt()
            await self._frontend.control(Sleep(sorted(wanted)))

    @_in_turn
    async def wake(self, memory: Iterable[Memory]) -> None:
        if not (wanted := set(memory) & self.asleep):
            return
        try:
            await self._frontend.control(Wake(sorted(wanted)))
            if wanted == self.asleep:
                await self._frontend.control(CaptureGraphs())
        except CallError as error:
            await self._frontend.control(Sleep(sorted(wanted)))
            message = f"{error}; the engine stays asleep, so free that memory and wake it again"
            raise CallError(message, error.status) from None
        self.asleep -= wanted

    async def _check(self, update: CheckWeights, payload: bytes = b"") -> Reply:
        if "weights" in self.asleep:
            raise CallError('the weights are asleep; wake them first, with the tag "weights"', 400)
        return await self._frontend.control(structs.replace(update, payload=payload))

    async def _apply(self, checked: Reply, version: str | None, abort: bool) -> Updated:
        paused = await self._halt(abort)
        try:
            reply = await self._frontend.control(ApplyWeights())
        except CallError as error:
            self._mark_stale()
            raise CallError(f"{error}; {self._why_stale()}", error.status) from None
        self._stale.difference_update(checked.tensors)
        if not self._buckets:
            self._updates += 1
            version = str(self._updates) if version is None else version
        if version is not None:
            self._frontend.set_weight_version(version)
        if self._buckets is not None:
            self._buckets += 1
        return Updated(paused, reply.transfer_seconds, reply.apply_seconds)

    async def _halt(self, abort: bool) -> int:
        if abort:
            self._frontend.abort(None)
        return await self._frontend.halt()

    async def _settle(self) -> None:
        self._frontend.refusal = self._why_refusing()
        if self._buckets is None and not self.asleep:
            await self._frontend.proceed()

    async def _leave(self, group: str) -> None:
        self._groups.discard(group)
        with contextlib.suppress(CallError):  # the engine has stopped
            await self._frontend.control(LeaveTrainer(group))

    def _mark_stale(self) -> None:
        weights = self._plan.checkpoint.architecture().weights()
        self._stale = {name for weight in weights for name in tensor_names(weight)}
        self._buckets, self._frontend.refusal = None, self._why_stale()
        logger.error("%s", self._why_stale())
        self._frontend.fail_all(Unavailable(self._why_stale()))

    def _check_joined(self, group: str) -> None:
        if group not in self._groups:
            problem = f"{shown(group)} has not been joined; call /init_weights_update_group"
            raise RequestError("group_name", problem)

    def _why_refusing(self) -> str | None:
        if self.asleep:
            return f"the engine is asleep ({', '.join(sorted(self.asleep))}); wake it first"
        return self._why_stale() if self._stale else None

    def _why_stale(self) -> str:
        return (
            "a weight update failed midway, so requests are refused until all weights have been "
            f"sent again ({len(self._stale)} tensors are left, such as {min(self._stale)})"
        )
