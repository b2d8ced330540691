"""From the items or blocks of an agent's request to the turns that chat templates expect."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from framework.frontend.chat.images import NamedImage
from framework.frontend.chat.messages import CalledFunction, Message, Part, PastCall
from framework.frontend.errors import RequestError, shown
from framework.frontend.json_input import convert

Role = Literal["system", "user", "assistant", "tool"]
Piece = str | NamedImage


class _Typed(Struct):
    type: str


class _Text(Struct):
    text: str


@dataclass(slots=True)
class _Turn:
    role: Role
    texts: list[Piece] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)
    answers: str | None = None  # the id of a call

    def message(self) -> Message:
        pieces = joined(filter(None, self.texts), "\n\n")
        parts = [Part("text", each) if isinstance(each, str) else each for each in pieces]
        texts = [each for each in pieces if isinstance(each, str)]
        return Message(
            role=self.role,
            content="".join(texts) if len(texts) == len(parts) else parts,
            tool_calls=self.calls or None,
            tool_call_id=self.answers,
            reasoning_content="\n\n".join(filter(None, self.thoughts)) or None,
        )


class History:
    """Neighbours of one role become one turn, since many templates insist on alternation."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._call_ids: set[str] = set()
        self._notes: list[Piece] = []  # system text that waits for a turn to join

    def system(self, text: str) -> None:
        """Later system text stays in place, inside the user's turn or tool result next to it.

        At the top it would change the cached prefix, and many templates refuse it elsewhere.
        """
        if not text:
            return
        last = self._turns[-1].role if self._turns else "system"
        if last == "system":
            self._turn("system").texts.append(text)
        else:
            texts = self._notes if last == "assistant" else self._turns[-1].texts
            texts.append(f"<system>\n{text}\n</system>")

    def user(self, *pieces: Piece) -> None:
        self._turn("user").texts += pieces

    def assistant(self, *pieces: Piece) -> None:
        self._turn("assistant").texts += pieces

    def thought(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._call_ids.add(call_id)
        function = CalledFunction(name=name, arguments=arguments)
        self._turn("assistant").calls.append(PastCall(function=function, id=call_id))

    def result(self, call_id: str, pieces: list[Piece], place: str) -> None:
        if call_id not in self._call_ids:
            raise RequestError(place, f"no earlier tool call has the id {shown(call_id)}")
        self._turns.append(_Turn("tool", [*pieces, *self._notes], answers=call_id))
        self._notes = []

    def messages(self) -> list[Message]:
        self._place_notes()
        return [turn.message() for turn in self._turns]

    def _turn(self, role: Role) -> _Turn:
        self._place_notes()
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def _place_notes(self) -> None:
        if self._notes:
            self._turns.append(_Turn("user", self._notes))
            self._notes = []


def joined(pieces: Iterable[Piece], separator: str = "\n") -> list[Piece]:
    """Neighbouring texts become one."""
    found: list[Piece] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        found += [separator.join(map(str, alike))] if is_text else alike
    return found


def pieces_of(
    content: str | list[Any], field: str, read: Callable[[Any, str], Piece]
) -> list[Piece]:
    """The texts and images of some content. `read` takes one part and its field."""
    if isinstance(content, str):
        return [content]
    return joined(read(part, f"{field}[{index}]") for index, part in enumerate(content))


def type_of(value: Any, place: str, known: Collection[str], default: str | None = None) -> str:
    """The `type` of an item, block or tool. An unknown type is refused by name."""
    if default and isinstance(value, dict) and value.get("type") is None:
        return default
    kind = convert(value, _Typed, place).type
    if kind not in known:
        problem = f"{shown(kind)} is not supported; this server takes {', '.join(known)}"
        raise RequestError(f"{place}.type", problem)
    return kind


def text_of(part: Any, place: str, known: Collection[str]) -> str:
    type_of(part, place, known)
    return convert(part, _Text, place).text
