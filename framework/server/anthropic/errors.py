"""Anthropic's error shape, and its words for a context that overflows."""

from typing import Any

from framework.frontend.checks import CONTEXT_OVERFLOW
from framework.frontend.errors import CallError, RequestError
from framework.server import wire

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: CallError) -> dict[str, Any]:
    said = wire.error_body(error)["error"]
    kind = _KINDS.get(error.status, "invalid_request_error")
    detail = {"type": kind, "message": said["message"], "param": said["param"]}
    return {"type": "error", "error": detail}


def reword_overflow(error: CallError) -> CallError:
    """Clients look for these words, and then shorten the history."""
    if isinstance(error, RequestError) and CONTEXT_OVERFLOW in error.problem:
        return RequestError("messages", f"prompt is too long ({error})")
    return error
