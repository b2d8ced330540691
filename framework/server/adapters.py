"""Routes that load and unload LoRA adapters."""

from functools import partial
from typing import Any

from msgspec import Struct

from framework.frontend.adapters import Adapters
from framework.frontend.errors import CallError, RequestError
from framework.frontend.json_input import convert
from framework.server.connection import Connection
from framework.server.state import State
from framework.server.wire import error_body


class UnloadBody(Struct, forbid_unknown_fields=True):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    pinned: bool = False


async def load(state: State, connection: Connection) -> None:
    adapters = state.frontend.adapters
    connection.error_body = partial(_reply, adapters)
    body = convert(await connection.json(), LoadBody)
    if body.pinned:
        raise RequestError("pinned", "is not supported; raise lora.slots to keep more adapters")
    await adapters.load(body.lora_name, body.lora_path)
    await connection.reply(_reply(adapters))


async def unload(state: State, connection: Connection) -> None:
    adapters = state.frontend.adapters
    connection.error_body = partial(_reply, adapters)
    adapters.unload(convert(await connection.json(), UnloadBody).lora_name)
    await connection.reply(_reply(adapters))


def _reply(adapters: Adapters, error: CallError | None = None) -> dict[str, Any]:
    """SGLang's fields. A refusal also has our usual `error`."""
    reply = {"success": not error, "loaded_adapters": adapters.folders, "error_message": ""}
    if error is None:
        return reply
    body = error_body(error)
    return reply | {"error_message": body["error"]["message"]} | body
