"""Reading and checking a request's grammar, away from the event loop."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import llguidance
import msgspec
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from framework.config.server import Limits
from framework.frontend.errors import RequestError, Unavailable
from framework.frontend.json_input import decode_json
from framework.frontend.request import Params
from framework.frontend.stops import Pattern
from framework.protocol import Grammar

T = TypeVar("T")

GRAMMAR_FIELDS = {"json_schema": "json_schema", "regex": "regex", "lark": "grammar"}
_THREADS = 2  # slow grammars queue here, and leave the other threads to prompts
_CACHED = 128
_STOP_FUEL = 10**7  # llguidance's own runs out on a pattern such as `.{1000}`


class Grammars:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._free_threads = asyncio.Semaphore(_THREADS)
        self._closed = False
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()

    async def requested(self, params: Params) -> Grammar | None:
        """The checked grammar from `json_schema`, `regex` or `grammar`, if one is given."""
        given = [kind for kind, name in GRAMMAR_FIELDS.items() if getattr(params, name) is not None]
        if not given:
            return None
        field = GRAMMAR_FIELDS[given[0]]
        if len(given) > 1:
            raise RequestError(field, f"cannot be used with {GRAMMAR_FIELDS[given[1]]}")
        text = getattr(params, field)
        if field == "json_schema":
            text = self._schema_text(text)
        return await self.check(field, given[0], text)

    async def check(self, field: str, kind: Any, text: str) -> Grammar:
        self.check_size(field, text)
        return await self._checked(field, (kind, text), partial(_compile, kind, text))

    async def written(self, field: str, key: Hashable, write: Callable[[], str]) -> Grammar:
        """The Lark grammar that `write` makes, cached under `key`.

        `write` also checks it, and raises ValueError if it is unusable.
        """
        return Grammar("lark", await self._checked(field, ("written", key), write))

    async def stop_pattern(self, regex: str) -> Pattern:
        self.check_size("stop_regex", regex)
        return await self._checked("stop_regex", ("stop", regex), partial(_stop_pattern, regex))

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False)

    def _schema_text(self, schema: dict[str, Any] | str) -> str:
        if isinstance(schema, str):
            self.check_size("json_schema", schema)
            schema = decode_json(schema.encode(), self._limits.json_depth, "json_schema")
        if not isinstance(schema, dict):
            raise RequestError("json_schema", "must be a JSON object")
        try:
            return msgspec.json.encode(schema).decode()
        except TypeError as error:
            raise RequestError("json_schema", f"is not JSON: {error}") from None

    def check_size(self, field: str, text: str) -> None:
        if len(text.encode()) > (limit := self._limits.schema_bytes):
            raise RequestError(field, f"is larger than {limit} bytes (server.limits.schema_bytes)")

    async def _checked(self, field: str, key: Hashable, work: Callable[[], T]) -> T:
        """The result of `work`, cached. Waiting for a thread does not count against its time."""
        if key not in self._cache:
            await self._free_threads.acquire()
            if key in self._cache:  # another call has checked it meanwhile
                self._free_threads.release()
            else:
                self._cache[key] = await self._in_time(field, work)
        self._cache.move_to_end(key)
        if len(self._cache) > _CACHED:
            self._cache.popitem(last=False)
        result: T = self._cache[key]
        return result

    async def _in_time(self, field: str, work: Callable[[], T]) -> T:
        if self._closed:
            self._free_threads.release()
            raise Unavailable("the engine was closed")
        seconds = self._limits.grammar_seconds
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(self._free_thread)  # also if its caller has given up
        try:
            return await asyncio.wait_for(asyncio.shield(running), seconds)
        except TimeoutError:
            problem = f"did not compile within {seconds} s (server.limits.grammar_seconds)"
        except RequestError:
            raise
        except ValueError as error:
            problem = f"is not a usable grammar: {str(error)[:500]}"
        raise RequestError(field, problem)

    def _free_thread(self, ended: asyncio.Future[Any]) -> None:
        ended.exception()  # or asyncio would log one that nobody awaits, with the grammar in it
        self._free_threads.release()


def _compile(kind: Any, text: str) -> Grammar:
    if kind == "lark":
        try:
            text = any_to_lark(text)
        except Exception as error:  # the converter raises nothing narrower
            raise ValueError(f"it is neither Lark with a `start:` rule nor GBNF: {error}") from None
    failed, messages = LLMatcher.validate_grammar_with_warnings(llguidance.grammar_from(kind, text))
    if failed:
        raise ValueError(messages[0])
    return Grammar(kind, text)


def _stop_pattern(regex: str) -> Pattern:
    """llguidance matches in linear time, where `re` could stall every stream."""
    _compile("regex", regex)
    try:
        _compile("regex", f"x(?:{regex})x")  # at its ends, llguidance would drop an anchor
    except ValueError:
        raise RequestError("stop_regex", r"cannot hold the anchors ^, $, \A and \z") from None
    lark = f"start: found\nfound[lazy]: /(?s:.*)/ /{llguidance.regex_to_lark(regex)}/"
    limits = LLParserLimits(
        initial_lexer_fuel=_STOP_FUEL, step_lexer_fuel=_STOP_FUEL, verbose_errors=False
    )
    matcher = LLMatcher(_bytes_as_tokens(), lark, log_level=0, limits=limits)
    if matcher.is_error() or matcher.is_accepting():
        raise ValueError(matcher.get_error() or "it matches the empty text")
    return matcher


@cache
def _bytes_as_tokens() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
