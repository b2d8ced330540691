"""An image as a caller gave it."""

import binascii
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from framework.frontend.errors import RequestError
from framework.protocol import ImageSpan
from framework.spec.tower import Tower

# What stands for a placeholder in the prompt: text, and spans that have no offset yet.
ProcessedImage = list[str | ImageSpan]

BASE64_AT_ONCE = 2**20  # characters; the decoder holds the GIL

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,15}):")
_FORMS = "send a data URL, base64 or an http(s) URL; local files are never read"


class Vision(NamedTuple):
    """Which images a model takes."""

    tower: Tower
    max_tokens: int | None  # a larger image is shrunk to this
    hosts: tuple[str, ...]  # images may be fetched from these


class ImageSource(NamedTuple):
    value: Any  # a URL or base64; in Python also a file's bytes, or a Pillow image
    field: str

    @property
    def scheme(self) -> str:
        found = isinstance(self.value, str) and _SCHEME.match(self.value)
        return found[1].lower() if found else ""

    @property
    def is_remote(self) -> bool:
        return self.scheme in ("http", "https")

    def refusal(self, problem: str) -> RequestError:
        return RequestError(self.field, problem)

    def too_large(self, most: int) -> RequestError:
        return self.refusal(f"is larger than {most} bytes (server.limits.image_bytes)")


def inline_bytes(source: ImageSource, most: int) -> bytes:
    """The file of an image that came in the request itself."""
    data = source.value
    if isinstance(data, str):
        data = _decode(source, most)
    if not isinstance(data, bytes):
        raise source.refusal(f"is not an image: {_FORMS}")
    if len(data) > most:
        raise source.too_large(most)
    return data


def _decode(source: ImageSource, most: int) -> bytes:
    text, start = source.value, 0
    if source.scheme == "data":
        start = text.find(",", 0, 256) + 1
        if not text[:start].lower().endswith(";base64,"):
            raise source.refusal("a data URL must have the form data:image/png;base64,...")
    elif source.scheme:
        raise source.refusal(f"has the scheme {source.scheme}: {_FORMS}")
    if len(text) - start > 2 * most + 8:  # even with line breaks
        raise source.too_large(most)
    if "%" in text:
        text, start = unquote(text[start:]), 0
    pieces, rest = [], ""
    try:
        for at in range(start, len(text), BASE64_AT_ONCE):
            rest += "".join(text[at : at + BASE64_AT_ONCE].split())
            whole = len(rest) // 4 * 4
            pieces.append(_from_base64(rest[:whole]))
            rest = rest[whole:]
        pieces.append(_from_base64(rest + "=" * (-len(rest) % 4)))
    except ValueError:
        raise source.refusal(f"is not base64: {_FORMS}") from None
    return b"".join(pieces)


def _from_base64(text: str) -> bytes:
    return binascii.a2b_base64(text.replace("-", "+").replace("_", "/"), strict_mode=True)
