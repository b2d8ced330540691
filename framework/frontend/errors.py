"""Why a call is not served."""

from collections.abc import Mapping

from framework.errors import PartitaError


class CallError(PartitaError):
    """A call failed, and others go on. `status` is the HTTP status that says so."""

    def __init__(self, message: str, status: int, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field


class RequestError(CallError, ValueError):
    """The caller's input is refused. The message starts with the field at fault."""

    exit_status = 2

    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(f"{field}: {problem}", status, field)
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[str | None, str, int]]:
        return type(self), (self.field, self.problem, self.status)

    def renamed(self, names: Mapping[str, str]) -> "RequestError":
        """The same refusal, under the name that a wire format gives the field."""
        field = self.field or ""
        return RequestError(names.get(field, field), self.problem, self.status)


class Unavailable(CallError):
    """The call may work later, or on another server."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 503)


def shown(value: object) -> str:
    """A caller's value for a message: escaped, and cut short."""
    text = "a huge number" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
