"""Splitting a reply into content and tool calls, the same wherever its pieces are cut.

The parser is a generator that reads like a parser of the whole text: `yield` waits for more.
"""

import json
import re
import secrets
import string
from collections.abc import Generator, Mapping

from msgspec import Struct

from framework.config.forms import ToolForm
from framework.frontend.chat.elements import Element, tags_of, value_of
from framework.frontend.chat.literals import read_arguments, to_json
from framework.frontend.chat.schemas import Schema, argument_schema, argument_types, typed
from framework.frontend.chat.tool_forms import head_pattern, key_pattern
from framework.frontend.stops import partial_match

_JSON_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_LONGEST_HEAD = 400
_DEEPEST = 64  # of nested tags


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


class _LiteralsEnd:
    """Finds the bracket that closes a call's literals, in a text that grows."""

    def __init__(self, quote: str | None) -> None:
        self._quotes = (quote,) if quote else ('"""', "'''", '"', "'")
        self._has_escapes = quote is None
        self._at = self._depth = 0
        self._inside = ""  # the quote that will end the string

    def find(self, text: str) -> int | None:
        while self._at < len(text):
            rest = text[self._at : self._at + len(self._quotes[0])]
            quotes = (self._inside,) if self._inside else self._quotes
            if any(len(quote) > len(rest) and quote.startswith(rest) for quote in quotes):
                return None
            if quote := next(filter(rest.startswith, quotes), ""):
                self._inside = "" if self._inside else quote
            elif self._inside:
                self._at += self._has_escapes and rest[0] == "\\"
            elif rest[0] in ")]}" and not self._depth:
                return self._at
            else:
                self._depth += (rest[0] in "([{") - (rest[0] in ")]}")
            self._at += len(quote) or 1
        return None


class ToolParser:
    """`schemas` has each tool's parameters, by its name."""

    def __init__(self, form: ToolForm, schemas: Mapping[str, Schema], parallel: bool) -> None:
        self._form, self._schemas, self._parallel = form, schemas, parallel
        self._markers = sorted((*form.openers, *form.fillers), key=len, reverse=True)
        self._final = False
        self._in_list = False  # a call without an opener of its own may follow
        self.calls = 0
        self.in_call = False  # a call's arguments have begun and not ended
        self._unread = ""
        self._doubtful = ""  # read, but content after all unless a call follows
        self._content = ""
        self._deltas: list[CallDelta] = []
        self._steps = self._reply()

    def feed(self, text: str, final: bool) -> tuple[str, list[CallDelta]]:
        self._unread += text
        self._final = final
        next(self._steps)
        if final:
            self._content += "" if self.in_call else self._doubtful + self._unread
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
            if self._form.style == "object":
                after_call = self._unread[0] == "{" and (yield from self._json_call(opened))
            elif just_opened or self._in_list:
                after_call = yield from self._named_call()
            else:
                bare = not opened and not after_call and (yield from self._starts_with_a_name())
                after_call = bare and (yield from self._named_call())
            self._in_list = after_call and self._form.call.startswith("{name}")
            if not after_call:
                self._content += self._doubtful
                self._doubtful = ""
                return

    def _skip_markers(self, after_call: bool) -> Generator[None, None, bool]:
        """Skip white space, fillers and openers, and say whether there was an opener."""
        markers, opened = self._markers, False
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
                self._in_list &= marker.isspace() or marker not in self._form.end
                self._take(len(marker))
                if opened or not after_call:
                    self._doubtful += marker

    def _json_call(self, opened: bool) -> Generator[None, None, bool]:
        scanner, scanned = _ObjectEnd(), 0
        while True:
            head = _JSON_HEAD.match(self._unread)
            if head and (opened or head[1] in self._schemas):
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
        if not opened and name not in self._schemas:
            return False
        self._take(end)
        self._begin(name)
        self._deltas[-1].arguments = arguments
        return True

    def _starts_with_a_name(self) -> Generator[None, None, bool]:
        """Whether a reply without an opener goes on, after the form's `begin`, as a call does."""
        if self._doubtful.strip() != self._form.begin.strip():
            return False
        head = self._form.call.partition("{arguments}")[0].strip()
        return bool((yield from self._one_of([head.replace("{name}", n) for n in self._schemas])))

    def _named_call(self) -> Generator[None, None, bool]:
        if not (head := (yield from self._match(head_pattern(self._form)))):
            return False
        self._take(head.end())
        if self._form.style == "json":
            yield from self._arguments(head["name"])
            return True
        self._begin(head["name"])
        self.in_call = True
        self._emit("{")
        if self._form.style == "tags":
            yield from self._tags(self._schemas.get(head["name"], {}))
        else:
            yield from self._literals()
        return True

    def _arguments(self, name: str) -> Generator[None, None, None]:
        self._begin(name)
        self.in_call = True
        scanner = _ObjectEnd()
        while True:
            end = scanner.find(self._unread)
            self._emit(self._take(len(self._unread) if end is None else end))
            if end is not None:
                self.in_call = False
                return
            yield

    def _literals(self) -> Generator[None, None, None]:
        scanner = _LiteralsEnd(self._form.quote)
        while (end := scanner.find(self._unread)) is None:
            yield
        text, assign = self._take(end + 1), self._form.argument.removeprefix("{key}")[0]
        try:
            self._emit(to_json(read_arguments(text[:-1], assign, self._form.quote))[1:])
        except ValueError:
            self._emit(text)  # not JSON, so the client sees that the call is malformed
        self.in_call = False

    def _tags(self, parameters: Schema) -> Generator[None, None, None]:
        # The last tag of a call may be left out, so any of them ends the arguments.
        ends = self._form.call.partition("{arguments}")[2].strip().split("\n")
        skipped = self._form.separator.strip()
        comma = ""
        while True:
            while not (unread := self._unread.lstrip().removeprefix(skipped).lstrip()):
                yield
            self._unread = unread
            if end := (yield from self._one_of(ends)):
                self._take(len(end))
                self._emit("}")
                self.in_call = False
                return
            if not (key := (yield from self._match(key_pattern(self._form)))):
                break
            if self._form.item and self._unread.startswith(tags_of(self._form).closes):
                break
            self._take(key.end())
            self._emit(f"{comma}{to_json(key['key'])}: ")
            comma = ", "
            if self._form.item:
                if not (yield from self._nested_value(parameters, key["key"])):
                    break
            elif flag := key.groupdict().get("is_string"):
                yield from self._value({"string" if flag == "true" else "null"})
            else:
                yield from self._value(argument_types(parameters, key["key"]))
        # Malformed or cut short. The object stays open, so no client takes the call for whole.
        while self._final and len(self._unread) < _LONGEST_HEAD:
            yield
        self.in_call = False

    def _value(self, types: set[str]) -> Generator[None, None, None]:
        """A string is passed on as it comes. Any other value waits for its end."""
        before, _, after = self._form.argument.partition("{value}")
        end = after.strip()
        lead, trail = before[len(before.rstrip()) :], after[: after.index(end)]
        if lead and (yield from self._one_of([lead])):
            self._take(len(lead))
        ends, streams, text = (trail + end, end), types == {"string"}, ""
        self._emit('"' * streams)
        while True:
            found = [(at, len(each)) for each in ends if (at := self._unread.find(each)) >= 0]
            at, size = min(found) if found else (partial_match(self._unread, ends), 0)
            piece = self._take(at + size)[:at]
            if streams:
                self._emit(to_json(piece)[1:-1])
            else:
                text += piece
            if found:
                self._emit('"' if streams else to_json(typed(text, types)))
                return
            yield

    def _nested_value(self, parameters: Schema, key: str) -> Generator[None, None, bool]:
        """As `_value`, where lists and objects are tags. False if it is malformed."""
        streams = argument_types(parameters, key) == {"string"}
        self._emit('"' * streams)
        if (element := (yield from self._element(0 if streams else _DEEPEST, streams))) is None:
            return False
        schema, item = argument_schema(parameters, key), self._form.item or ""
        self._emit('"' if streams else to_json(value_of(element, schema, parameters, item)))
        return True

    def _element(self, levels: int, streams: bool) -> Generator[None, None, Element | None]:
        """Read an element up to its closing tag. None if it is malformed.

        The closing tag's key is not compared, since a grammar cannot repeat a free key. A call that
        lacks a tag still never ends as valid JSON.
        """
        tags, text = tags_of(self._form), ""
        children: list[tuple[str, Element]] = []
        while True:
            at = self._unread.find(tags.opens)
            piece = self._take(partial_match(self._unread, [tags.opens]) if at < 0 else at)
            if streams:
                self._emit(to_json(piece)[1:-1])
            else:
                text += piece
            if at < 0:
                yield
                continue
            if not (tag := (yield from self._match(key_pattern(self._form)))):
                return None
            if self._take(tag.end()).startswith(tags.closes):
                return None if children and text.strip() else children or text
            if not levels or (child := (yield from self._element(levels - 1, False))) is None:
                return None
            children.append((tag["key"], child))

    def _one_of(self, texts: list[str]) -> Generator[None, None, str]:
        """Which of `texts` comes next, if any."""
        while not (found := next(filter(self._unread.startswith, texts), "")):
            if not any(text.startswith(self._unread) for text in texts):
                break
            yield
        return found

    def _match(self, pattern: re.Pattern[str]) -> Generator[None, None, re.Match[str] | None]:
        while not (found := pattern.match(self._unread, 0, _LONGEST_HEAD)):
            if self._final or len(self._unread) >= _LONGEST_HEAD:
                break
            yield
        return found

    def _emit(self, arguments: str) -> None:
        if arguments:
            if not self._deltas:
                self._deltas.append(CallDelta(self.calls - 1))
            self._deltas[-1].arguments += arguments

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
