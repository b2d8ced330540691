"""SGLang's routes that act on the engine itself."""

import asyncio
import os
import time
from typing import Literal
from urllib.parse import parse_qs

from msgspec import Struct

from framework.control import FlushCache, StartProfile, StopProfile
from framework.frontend.checks import check_range
from framework.frontend.errors import CallError, RequestError
from framework.frontend.json_input import convert
from framework.server.connection import Connection
from framework.server.state import State
from framework.server.wire import LONGEST_NAME

_FLUSH_RETRY_SECONDS = 0.05


class AbortBody(Struct, forbid_unknown_fields=True):
    rid: str = ""
    abort_all: bool = False


class PauseBody(Struct, forbid_unknown_fields=True):
    mode: str = "abort"


class ProfileBody(Struct, forbid_unknown_fields=True):
    output_dir: str = ""
    activities: list[Literal["CPU", "GPU"]] = []  # a trace always has both


async def abort_request(state: State, connection: Connection) -> None:
    body = convert(await connection.json(), AbortBody)
    if body.abort_all:
        state.guard.check_admin(connection.headers)
    if body.abort_all or len(body.rid) <= LONGEST_NAME:  # calls at the gate remember each name
        state.frontend.abort(None if body.abort_all else body.rid)
    await connection.reply_text()


async def flush_cache(state: State, connection: Connection) -> None:
    """`?timeout=` is how many seconds to wait for running requests to end."""
    query = parse_qs(connection.scope["query_string"].decode("latin-1"))
    try:
        timeout = float(query.get("timeout", ["0"])[0])
    except ValueError:
        raise RequestError("timeout", "must be a number of seconds") from None
    check_range("timeout", timeout, 0, 3600)
    deadline = time.monotonic() + timeout
    while True:
        try:
            await state.frontend.control(FlushCache())
            return await connection.reply_text("Cache flushed.\n")
        except CallError as error:
            if error.status != 400 or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(_FLUSH_RETRY_SECONDS)


async def pause_generation(state: State, connection: Connection) -> None:
    await state.frontend.pause(convert(await connection.json(), PauseBody).mode)
    await connection.reply({"message": "Generation paused.", "status": "ok"})


async def continue_generation(state: State, connection: Connection) -> None:
    await state.frontend.resume()
    await connection.reply({"message": "Generation continued.", "status": "ok"})


async def start_profile(state: State, connection: Connection) -> None:
    body = convert(await connection.json(), ProfileBody)
    if "\0" in body.output_dir:
        raise RequestError("output_dir", "is not a path")
    folder = os.path.abspath(body.output_dir or os.path.join(state.plan.cache_dir, "profiles"))
    await state.frontend.control(StartProfile(folder))
    await connection.reply_text(f"Profiling. The trace will be in {folder}\n")


async def stop_profile(state: State, connection: Connection) -> None:
    await state.frontend.control(StopProfile())
    await connection.reply_text("The trace is written.\n")
