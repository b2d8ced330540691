"""What a wire format gives the HTTP layer and `task=generate`: jobs, and their rendering."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from framework.frontend.arrivals import Arrival
from framework.frontend.call import Call
from framework.frontend.checks import CONTEXT_OVERFLOW, check_length
from framework.frontend.choice import Delta
from framework.frontend.errors import CallError, RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.json_input import convert
from framework.frontend.options import HARMLESS
from framework.frontend.request import Job

T = TypeVar("T")

LOWEST_LOGPROB = -9999.0  # JSON has no -inf
LONGEST_NAME = 1024  # every event of every choice repeats it

encode = msgspec.json.Encoder().encode


class Exchange:
    """One request in one wire format. A subclass reads the body in `__init__`."""

    jobs: list[Job]
    arrival: Arrival | None = None  # where the call was known before its body was read
    stream = False
    stream_end = b"data: [DONE]\n\n"
    field_names: Mapping[str, str] = {}  # ours to the format's, for refusals

    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        self.frontend, self.model, self.request_id = frontend, frontend.model, request_id

    async def submit(self) -> Call:
        try:
            return await self.frontend.submit(self.jobs, self.request_id, self.arrival)
        except RequestError as error:
            raise self.in_own_terms(error) from None

    def reply_name(self, model: str | None, lora_path: str | None) -> str:
        """The reply's `model`: the adapter or alias that was asked for, or else the served name."""
        adapter = self.frontend.adapters.choose(model, lora_path)
        return adapter or (model if model in self.model.aliases else self.model.name)

    def in_own_terms(self, error: CallError) -> CallError:
        """The error as this wire format names and words it."""
        return error.renamed(self.field_names) if isinstance(error, RequestError) else error

    def whole(self, call: Call, deltas: list[Delta]) -> Any:
        """The reply when it is not streamed."""
        raise NotImplementedError

    def first_events(self, call: Call) -> list[Any]:
        """Sent along with a stream's first tokens."""
        return []

    def event(self, call: Call, delta: Delta) -> Any:
        """A stream's event for this delta, or None if it has nothing to say."""
        raise NotImplementedError

    def last_event(self, call: Call) -> Any:
        return None

    def error_event(self, error: CallError) -> Any:
        """How a stream that has begun says that it failed."""
        return error_body(error)

    def frame(self, event: Any) -> bytes:
        """An event as it is sent."""
        return b"" if event is None else b"data: %b\n\n" % encode(event)


def read_body(body: Any, kind: type[T], harmless: Collection[str] = HARMLESS) -> T:
    """The body as `kind`, without the fields that change nothing about a reply."""
    if isinstance(body, dict):
        body = {key: value for key, value in body.items() if key not in harmless}
    return convert(body, kind)


def check_name(field: str, name: str | None) -> None:
    check_length(field, name, LONGEST_NAME)


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def error_body(error: CallError) -> dict[str, Any]:
    """OpenAI's shape. SGLang's clients read only its message."""
    kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
    kind = kinds.get(error.status, "invalid_request_error")
    message = str(error).encode(errors="backslashreplace").decode()
    code = None
    if error.status == 401:
        code = "invalid_api_key"
    elif error.status == 404 and error.field == "model":
        code = "model_not_found"
    elif CONTEXT_OVERFLOW in message:
        code = "context_length_exceeded"
    return {
        "error": {
            "message": message,
            "type": "server_error" if error.status >= 500 else kind,
            "param": error.field and error.field.encode(errors="backslashreplace").decode(),
            "code": code,
        }
    }
