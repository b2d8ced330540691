"""Single calls to an OpenAI-style server, ours or a peer's."""

import http.client
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import msgspec

from framework.config.convert import HIDDEN
from framework.errors import PartitaError

CALL_SECONDS = 600
SHOWN_CHARACTERS = 300


class ServerRefusal(PartitaError):
    """The server answered, with an error."""


@dataclass(frozen=True)
class Endpoint:
    url: str  # what precedes /v1
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def headers(self, *, admin: bool = False) -> dict[str, str]:
        key = (admin and self.admin_key) or self.api_key
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        return {"Content-Type": "application/json"} | authorization

    def call(
        self, route: str, body: Any = None, *, admin: bool = False, seconds: float = CALL_SECONDS
    ) -> bytes:
        """GET, or with a body POST. No proxy is used and no redirect followed."""
        parts = urlsplit(self.url)
        secure = parts.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            with closing(connect(parts.netloc, timeout=seconds)) as connection:
                connection.request(method, parts.path + route, data, self.headers(admin=admin))
                response = connection.getresponse()
                reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise PartitaError(f"{self.url}{route} did not answer: {error}") from None
        if response.status != http.client.OK:
            raise ServerRefusal(
                f"{self.url}{route} answered {self.explain(response.status, reply)}"
            )
        return reply

    def is_healthy(self) -> bool:
        try:
            self.call("/health", seconds=5)
        except PartitaError:
            return False
        return True

    def explain(self, status: int, reply: bytes) -> str:
        """An error reply as one line, without our keys, which some servers quote."""
        try:
            text = str(msgspec.json.decode(reply)["error"]["message"])
        except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
            text = reply.decode(errors="replace")
        for key in filter(None, (self.api_key, self.admin_key)):
            text = text.replace(key, HIDDEN)
        hint = "; set PARTITA_API_KEY" if status == http.client.UNAUTHORIZED else ""
        return f"{status}: {printable(' '.join(text.split())[:SHOWN_CHARACTERS])}{hint}"


def printable(text: str) -> str:
    """Text from elsewhere must not steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
