"""SGLang's routes for a trainer: weight updates, sleep and wake."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from framework.control import JoinTrainer, Memory, TensorSpec
from framework.frontend.errors import CallError, RequestError
from framework.frontend.json_input import convert
from framework.frontend.training import ALL_MEMORY, Updated
from framework.server.connection import Connection
from framework.server.state import Handler, State
from framework.server.wire import error_body

Body = TypeVar("Body")
Action = Callable[[State, Body], Awaitable[Updated | None]]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]

TENSOR_BODY_BYTES = 2**32  # one embedding table is far over the limit for requests


class BeginBody(Struct, kw_only=True, forbid_unknown_fields=True):
    abort_all_requests: bool = False


class EndBody(Struct, kw_only=True, forbid_unknown_fields=True):
    weight_version: Name | None = None


class UpdateBody(BeginBody, kw_only=True):
    weight_version: Name | None = None
    flush_cache: bool = True  # whatever it says, the KV of other weights is never reused


class DiskBody(UpdateBody, kw_only=True):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"


class TensorBody(UpdateBody, kw_only=True):
    serialized_named_tensors: str | list[str]
    load_format: Literal["auto", "safetensors"] = "auto"


class GroupBody(Struct, kw_only=True, forbid_unknown_fields=True):
    group_name: Name = "weight_update_group"


class DistributedBody(UpdateBody, kw_only=True):
    names: Annotated[list[str], Meta(min_length=1)]
    dtypes: list[str]
    shapes: list[tuple[Size, ...]]
    group_name: Name = "weight_update_group"


class JoinBody(GroupBody, kw_only=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    backend: Literal["nccl", "gloo"] = "nccl"
    timeout: Annotated[float, Meta(ge=0.1, le=86400)] = 300


class MemoryBody(Struct, forbid_unknown_fields=True):
    tags: list[Literal["kv_cache", "weights", "cuda_graph"]] = []

    @property
    def memory(self) -> list[Memory]:
        """`cuda_graph` adds nothing: graphs are freed at any sleep, and return at a full wake."""
        return [memory for memory in ALL_MEMORY if memory in self.tags or not self.tags]


def _refusal(error: CallError) -> dict[str, Any]:
    """Our usual `error`, and SGLang's fields beside it."""
    body = error_body(error)
    return body | {"success": False, "message": body["error"]["message"]}


def _route(
    kind: type[Body], done: str, limit: int | None = None
) -> Callable[[Action[Body]], Handler]:
    """Make a handler that reads a body of this `kind`, and replies in SGLang's shape."""

    def wrap(action: Action[Body]) -> Handler:
        async def handle(state: State, connection: Connection) -> None:
            frontend = state.frontend
            connection.error_body = _refusal
            updated = await action(state, convert(await connection.json(limit), kind))
            reply: dict[str, Any] = {"success": True, "message": done}
            reply["weight_version"] = frontend.weight_version
            if updated:
                reply["num_paused_requests"] = updated.paused_requests
                reply["transfer_seconds"] = updated.transfer_seconds
                reply["apply_seconds"] = updated.apply_seconds
            await connection.reply(reply)

        return handle

    return wrap


@_route(BeginBody, "Requests wait for /end_weight_update.")
async def begin(state: State, body: BeginBody) -> None:
    await state.training.begin(body.abort_all_requests)


@_route(EndBody, "The update has ended.")
async def end(state: State, body: EndBody) -> None:
    await state.training.end(body.weight_version)


@_route(DiskBody, "The weights are updated.")
async def from_disk(state: State, body: DiskBody) -> Updated:
    options = body.weight_version, body.abort_all_requests
    return await state.training.from_disk(body.model_path, *options)


@_route(TensorBody, "The weights are updated.", TENSOR_BODY_BYTES)
async def from_tensor(state: State, body: TensorBody) -> Updated:
    field, given = "serialized_named_tensors", body.serialized_named_tensors
    copies = [given] if isinstance(given, str) else given
    if not copies or any(copy != copies[0] for copy in copies[1:]):
        raise RequestError(field, "must hold one entry of whole tensors; ranks cut their own parts")
    try:
        data = await asyncio.to_thread(base64.b64decode, copies[0], validate=True)
    except ValueError:
        raise RequestError(field, "is not base64") from None
    return await state.training.from_bytes(data, body.weight_version, body.abort_all_requests)


@_route(DistributedBody, "The weights are updated.")
async def from_distributed(state: State, body: DistributedBody) -> Updated:
    for field in ("dtypes", "shapes"):
        if (count := len(getattr(body, field))) != len(body.names):
            raise RequestError(field, f"has {count} entries for {len(body.names)} names")
    if len(set(body.names)) < len(body.names):
        raise RequestError("names", "holds a name twice")
    tensors = list(map(TensorSpec, body.names, body.dtypes, body.shapes))
    options = body.weight_version, body.abort_all_requests
    return await state.training.from_group(body.group_name, tensors, *options)


@_route(JoinBody, "The ranks have joined the group.")
async def join(state: State, body: JoinBody) -> None:
    group = JoinTrainer(
        name=body.group_name,
        host=body.master_address,
        port=body.master_port,
        first_rank=body.rank_offset,
        size=body.world_size,
        backend=body.backend,
        seconds=body.timeout,
    )
    await state.training.join(group)


@_route(GroupBody, "The ranks have left the group.")
async def leave(state: State, body: GroupBody) -> None:
    await state.training.leave(body.group_name)


@_route(MemoryBody, "The memory is released.")
async def sleep(state: State, body: MemoryBody) -> None:
    await state.training.sleep(body.memory)


@_route(MemoryBody, "The memory is back.")
async def wake(state: State, body: MemoryBody) -> None:
    await state.training.wake(body.memory)
