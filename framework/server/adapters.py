"""Routes that load and unload LoRA adapters."""

from msgspec import Struct

from framework.frontend.decoding import convert
from framework.frontend.errors import CallError, RequestError
from framework.server.connection import Connection
from framework.server.state import State
from framework.server.wire import error_body


class UnloadBody(Struct, forbid_unknown_fields=True):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    pinned: bool = False


async def load(state: State, connection: Connection) -> None:
    try:
        body = convert(await connection.json(), LoadBody)
        if body.pinned:
            raise RequestError("pinned", "is not supported; raise lora.slots to keep more adapters")
        await state.frontend.adapters.load(body.lora_name, body.lora_path)
    except CallError as error:
        return await _reply(state, connection, error)
    await _reply(state, connection)


async def unload(state: State, connection: Connection) -> None:
    try:
        state.frontend.adapters.unload(convert(await connection.json(), UnloadBody).lora_name)
    except CallError as error:
        return await _reply(state, connection, error)
    await _reply(state, connection)


async def _reply(state: State, connection: Connection, error: CallError | None = None) -> None:
    """SGLang's shape, and beside it that of all our errors."""
    reply = {"success": not error, "loaded_adapters": state.frontend.adapters.folders}
    if error is None:
        return await connection.reply(reply | {"error_message": ""})
    state.frontend.metrics.refused[error.status] += 1
    body = error_body(error)
    await connection.reply(reply | {"error_message": body["error"]["message"]} | body, error.status)
