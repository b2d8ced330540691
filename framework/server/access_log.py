"""A line for each request. Of all that a caller wrote, it holds only the request's id."""

import logging
import re
import time
from typing import Any

from framework.frontend.errors import CallError
from framework.server.connection import Connection

logger = logging.getLogger(__name__)

_FIELD_NAME = re.compile(r"[a-z_]{1,40}(?![^.\[])")
_LIMIT = re.compile(r"\(((?:server|scheduler)\.[a-z_.]{1,40})[=)]")


def log_request(connection: Connection, route: str, level: int) -> None:
    """`route` is our pattern for the path, which may itself hold a stored response's id."""
    fields: dict[str, Any] = {
        "method": connection.scope["method"],
        "route": route,
        "status": connection.status,
        "seconds": round(time.monotonic() - connection.arrived, 4),
        "client": _address(connection.scope["client"]),
        "request_id": connection.request_id,
    }
    if call := connection.call:
        fields["prompt_tokens"], fields["output_tokens"] = call.token_counts()
    if connection.error:
        fields |= cause_of(connection.error)
    _write(level, fields)


def log_unrouted(client: tuple[str, int] | None, error: CallError) -> None:
    _write(logging.INFO, {"status": error.status, "client": _address(client)} | cause_of(error))


def cause_of(error: CallError) -> dict[str, str]:
    """A refusal's message may quote the prompt, so only its field and limit are named."""
    if error.status == 503:  # these speak only of the server
        return {"cause": str(error)}
    cause = {}
    if field := _FIELD_NAME.match(error.field or ""):
        cause["field"] = field[0]
    if limit := _LIMIT.search(str(error)):
        cause["limit"] = limit[1]
    return cause


def _address(client: tuple[str, int] | None) -> str | None:
    return client[0] if client else None


def _write(level: int, fields: dict[str, Any]) -> None:
    pairs = (f"{key}={_word(value)}" for key, value in fields.items())
    logger.log(level, "Request %s", " ".join(pairs), extra={"fields": fields})


def _word(value: Any) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else repr(text)
