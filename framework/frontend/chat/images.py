"""A chat's images on their way through its template.

While turns are joined and reshaped, an image is a mark in its message's text. The template then
gets it as a part, and writes the model's placeholder.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import structs

from framework.frontend.chat.dialect import Dialect
from framework.frontend.chat.messages import Chat, ImageUrl, Message, Part
from framework.frontend.errors import RequestError
from framework.frontend.images.sources import ImageSource

IMAGE_PARTS = ("image_url", "image", "image_pil")

_SECRET = secrets.randbits(96)  # no caller can spell it, and no filter changes digits
_HIDDEN = f"[{_SECRET}]"  # in place of a placeholder that a text spells
_MARK = re.compile(rf"\[{_SECRET}:(\d+)\]")


class NamedImage(Part):
    """An image from another wire format. `field` is its place there, for refusals."""

    field: str = ""


class Rendered(NamedTuple):
    text: str
    order: list[int]  # of the images in it
    real: list[bool]  # for each placeholder in it: whether an image is meant


def _mark(index: int) -> str:
    return f"[{_SECRET}:{index}]"


def _split_marks(text: str) -> Iterator[str | int]:
    """The pieces of text, and the index of each image between them."""
    for at, piece in enumerate(_MARK.split(text)):
        if piece:
            yield int(piece) if at % 2 else piece


def _joined(texts: Iterable[str], separator: str = "\n") -> str:
    """Templates put nothing between an image and its neighbours."""
    pieces: list[str] = []
    for text in texts:
        ends = pieces and _MARK.match(pieces[-1], max(0, pieces[-1].rfind("[")))
        after_image = ends and ends.end() == len(pieces[-1])
        pieces += [text] if not pieces or after_image or _MARK.match(text) else [separator, text]
    return "".join(pieces)


def sources_in(chat: Chat) -> list[ImageSource]:
    sources = []
    for at, message in enumerate(chat.messages):
        for index, part in enumerate(_parts(message)):
            if part.type not in IMAGE_PARTS:
                continue
            field = (
                part.field if isinstance(part, NamedImage) else f"messages[{at}].content[{index}]"
            )
            if message.role not in ("user", "tool"):
                raise RequestError(field, "an image must be in a user's or a tool's message")
            url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
            given = [each for each in (url, part.image, part.image_pil) if each is not None]
            if len(given) != 1:
                raise RequestError(field, "needs one image, such as image_url.url")
            sources.append(ImageSource(given[0], field))
    return sources


def with_marks(chat: Chat) -> Chat:
    messages, count = [], 0
    for at, message in enumerate(chat.messages):
        if any(part.type in IMAGE_PARTS for part in _parts(message)):
            texts = []
            for index, part in enumerate(_parts(message)):
                is_image = part.type in IMAGE_PARTS
                texts.append(_mark(count) if is_image else part.as_text(f"messages[{at}]", index))
                count += is_image
            message = structs.replace(message, content=_joined(texts))
        messages.append(message)
    return structs.replace(chat, messages=messages)


def render(
    marked: Chat, count: int, dialect: Dialect, placeholder: str, frame: tuple[str, str]
) -> Rendered:
    """Where a template takes no image part, as in many a tool's result, we write it ourselves."""
    order: list[int] = []

    def as_parts(content: Any) -> Any:
        text = content if isinstance(content, str) else "".join(p["text"] for p in content or ())
        if not _MARK.search(text):
            return content
        return [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else note(piece, {"type": "image"})
            for piece in _split_marks(text)
        ]

    def as_text(content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": as_text(part["text"])} for part in content]
        spelt = placeholder.join(frame)
        return content and _MARK.sub(lambda found: note(int(found[1]), spelt), content)

    def note(index: int, value: Any) -> Any:
        order.append(index)
        return value

    def attempt(convert: Any) -> Rendered:
        def rewrite(variables: dict[str, Any]) -> dict[str, Any]:
            order.clear()
            variables = _hidden(variables, placeholder)
            turns = [m | {"content": convert(m["content"])} for m in variables["messages"]]
            return variables | {"messages": turns}

        pieces = dialect.render(marked, rewrite).split(placeholder)
        if len(pieces) - 1 != count or len(order) != count:
            problem = f"the chat template wrote {len(pieces) - 1} placeholders for {count} images"
            raise RequestError("messages", problem)
        real = [each for piece in pieces for each in (*[False] * piece.count(_HIDDEN), True)]
        return Rendered(placeholder.join(pieces).replace(_HIDDEN, placeholder), order, real[:-1])

    with suppress(RequestError):
        return attempt(as_parts)
    return attempt(as_text)


def _parts(message: Message) -> Sequence[Part]:
    return message.content if isinstance(message.content, list) else ()


def _hidden(value: Any, placeholder: str) -> Any:
    if isinstance(value, str):
        return value.replace(placeholder, _HIDDEN)
    if isinstance(value, dict):
        return {_hidden(key, placeholder): _hidden(v, placeholder) for key, v in value.items()}
    return [_hidden(item, placeholder) for item in value] if isinstance(value, list) else value
