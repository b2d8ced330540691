"""Splitting a reply into content and tool calls, the same wherever its pieces are cut.

The parser is a generator that reads like a parser of the whole text: `yield` waits for more.
"""

import json
import re
import secrets
import string
from collections.abc import Collection, Generator

from msgspec import Struct

from framework.frontend.chat.tool_forms import SEPARATOR, ToolForm
from framework.frontend.stops import partial_match

_JSON_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_PLAIN_HEAD = re.compile(
    rf"(?:function{SEPARATOR})?([^\s<\[{{]+)"
    rf"(?:{SEPARATOR}|\s*```json|(?:\[CALL_ID\]\w+)?\[ARGS\])\s*"
)
_LONGEST_HEAD = 256


class CallDelta(Struct):
    """More of one call. Its first delta has the name and an id."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class _ObjectEnd:
    """Finds where a JSON object ends, over several pieces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = self._escaped = False

    def find(self, piece: str) -> int | None:
        for at, char in enumerate(piece):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = char == "\\"
                self._in_string = char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return at + 1
        return None


class ToolParser:
    def __init__(self, form: ToolForm, names: Collection[str], parallel: bool) -> None:
        self._form, self._names, self._parallel = form, names, parallel
        self.calls = 0
        self.in_call = False  # a call's arguments have begun and not ended
        self._unread = ""
        self._doubtful = ""  # read, but content after all unless a call follows
        self._content = ""
        self._deltas: list[CallDelta] = []
        self._steps = self._reply()

    def feed(self, text: str, final: bool) -> tuple[str, list[CallDelta]]:
        self._unread += text
        next(self._steps)
        if final:
            self._content += self._doubtful + self._unread
            self._doubtful = self._unread = ""
        content, deltas, self._content, self._deltas = self._content, self._deltas, "", []
        return content, deltas if self._parallel else [d for d in deltas if d.index == 0]

    def _reply(self) -> Generator[None, None, None]:
        if self._form.bare:
            yield from self._calls(opened=False)
        while True:
            yield from self._text()
            yield from self._calls(opened=True)

    def _text(self) -> Generator[None, None, None]:
        """Pass content on, up to the next opener and the white space before it."""
        openers = self._form.openers
        while True:
            found = [at for opener in openers if (at := self._unread.find(opener)) >= 0]
            end = min(found) if found else partial_match(self._unread, openers)
            self._content += self._take(len(self._unread[:end].rstrip()))
            if found:
                return
            yield

    def _calls(self, opened: bool) -> Generator[None, None, None]:
        """Read calls until something else comes."""
        after_call = False
        while True:
            just_opened = yield from self._skip_markers(after_call)
            opened |= just_opened
            if self._form.as_json:
                after_call = self._unread[0] == "{" and (yield from self._json_call(opened))
            else:
                after_call = just_opened and (yield from self._plain_call())
            if not after_call:
                self._content += self._doubtful
                self._doubtful = ""
                return

    def _skip_markers(self, after_call: bool) -> Generator[None, None, bool]:
        """Skip white space, fillers and openers, and say whether there was an opener."""
        markers = (*self._form.openers, *self._form.fillers)
        opened = False
        while True:
            unread = self._unread
            marker = unread[0] if unread[:1].isspace() else None
            marker = marker or next((m for m in markers if unread.startswith(m)), None)
            if any(len(m) > len(unread) and m.startswith(unread) for m in markers):
                yield  # even after a match: "[" is a filler, and the start of "[TOOL_CALLS]"
            elif marker is None:
                return opened
            else:
                opened |= marker in self._form.openers
                self._take(len(marker))
                if opened or not after_call:
                    self._doubtful += marker

    def _json_call(self, opened: bool) -> Generator[None, None, bool]:
        scanner, scanned = _ObjectEnd(), 0
        while True:
            head = _JSON_HEAD.match(self._unread)
            if head and (opened or head[1] in self._names):
                self._take(head.end())
                yield from self._arguments(head[1])
                yield from self._rest_of_object()
                return True
            if not (opened or self._may_be_call()):
                return False
            if (end := scanner.find(self._unread[scanned:])) is not None:
                return self._whole_call(scanned + end, opened)
            scanned = len(self._unread)
            yield

    def _may_be_call(self) -> bool:
        """Whether an object with no opener starts with a key that calls have."""
        start = self._unread[1:_LONGEST_HEAD].lstrip()
        keys = ('"name"', '"type"', '"arguments"', '"parameters"')
        return any(key.startswith(start[: len(key)]) for key in keys)

    def _whole_call(self, end: int, opened: bool) -> bool:
        """A call with its keys in another order, or with no arguments, cannot be streamed."""
        try:
            call = json.loads(self._unread[:end])
            name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            (name + arguments).encode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if not opened and name not in self._names:
            return False
        self._take(end)
        self._begin(name)
        self._deltas[-1].arguments = arguments
        return True

    def _plain_call(self) -> Generator[None, None, bool]:
        while (brace := self._unread.find("{", 0, _LONGEST_HEAD)) < 0:
            if len(self._unread) >= _LONGEST_HEAD:
                return False
            yield
        if not (head := _PLAIN_HEAD.fullmatch(self._unread, 0, brace)):
            return False
        self._take(brace)
        yield from self._arguments(head[1])
        return True

    def _arguments(self, name: str) -> Generator[None, None, None]:
        self._begin(name)
        self.in_call = True
        scanner = _ObjectEnd()
        while True:
            end = scanner.find(self._unread)
            if piece := self._take(len(self._unread) if end is None else end):
                if not self._deltas:
                    self._deltas.append(CallDelta(self.calls - 1))
                self._deltas[-1].arguments += piece
            if end is not None:
                self.in_call = False
                return
            yield

    def _rest_of_object(self) -> Generator[None, None, None]:
        scanner = _ObjectEnd(depth=1)
        while (end := scanner.find(self._unread)) is None:
            self._unread = ""
            yield
        self._take(end)

    def _begin(self, name: str) -> None:
        # Mistral's templates accept only ids of nine letters and digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._deltas.append(CallDelta(self.calls, call_id, name))
        self.calls += 1
        self._doubtful = ""

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken
