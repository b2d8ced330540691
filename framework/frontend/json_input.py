"""From a caller's JSON to typed values, with refusals that name the field."""

import json
import math
import re
import sys
import time
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from framework.frontend.errors import RequestError, shown

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_SURROGATE = re.compile("[\ud800-\udfff]")
_ERROR_PLACE = re.compile(r"\(byte (\d+)\)")
_VALUES_PER_ITEM = 5  # a number is cheaper to read than an array, but it too takes fresh memory
_LARGEST_EXPLAINED = 2**20  # finding the field at fault takes a second, far slower parse
_SLOW_BYTES, _TURN_SECONDS = 2**22, 0.03
_NAMED_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


def decode_json(
    data: bytes, max_depth: int, field: str = "body", max_items: int = sys.maxsize
) -> Any:
    """The parser holds the GIL until it ends, so JSON that is slow to parse is refused first."""
    _check_shape(data, max_depth, max_items, field)
    _give_way(data)
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = str(error)
    finally:
        _give_way(data)
    if len(data) > _LARGEST_EXPLAINED:
        at = _ERROR_PLACE.search(problem)
        if at and data.startswith((b"NaN", b"Infinity"), int(at[1])):
            problem += ": numbers must be finite"
        raise RequestError(field, f"is not valid JSON ({problem})")
    try:
        # The standard parser lets NaN and lone surrogates in, so their field can be found.
        lenient = json.loads(data.decode())
    except UnicodeDecodeError:
        raise RequestError(field, "is not UTF-8") from None
    except (ValueError, RecursionError):
        lenient = None
    check_plain(lenient, max_depth, "" if isinstance(lenient, dict) else field)
    raise RequestError(field, f"is not valid JSON ({problem})")


def check_plain(value: Any, max_depth: int, field: str = "") -> None:
    """Refuse what strict JSON could not carry: NaN, infinities and half characters."""
    if max_depth < 0:
        raise RequestError(field, "nests too deeply (server.limits.json_depth)")
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(field, f"must be a finite number, not {value}")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise RequestError(field or "body", "holds half a surrogate pair, which is not text")
    if isinstance(value, dict):
        for key, item in value.items():
            check_plain(key, max_depth, field)
            check_plain(item, max_depth - 1, f"{field}.{key}" if field else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if type(item) is not int:
                check_plain(item, max_depth - 1, f"{field}[{index}]")


def convert(value: Any, kind: type[T], field: str = "") -> T:
    """`value` as `kind`. In an object, a null counts as absent and 4.0 as 4."""
    if isinstance(value, dict):
        value = {key: _whole(item) for key, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind, str_keys=_has_text_keys(value))
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
    except OverflowError:
        problem, place = "holds a number that is too large", ""
    path = field + place.rpartition("`$")[2].rstrip("`").replace("[...]", "")
    if named := _NAMED_FIELD.fullmatch(problem):
        path += f".{shown(named[2])[1:-1]}"
        problem = "is not supported" if named[1] == "contains unknown" else "is required"
    raise RequestError(path.lstrip(".") or "body", problem[0].lower() + problem[1:200])


def _whole(value: Any) -> Any:
    """Data frames write a column of counts as floats once it has a gap."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _has_text_keys(value: Any) -> bool:
    """JSON spells the token ids of `logit_bias` as text; Python callers need not."""
    bias = value.get("logit_bias") if isinstance(value, dict) else None
    return isinstance(bias, dict) and all(isinstance(key, str) for key in bias)


def _give_way(data: bytes) -> None:
    """Let streams run between passes over a large body. Sending a token takes the GIL often."""
    if len(data) > _SLOW_BYTES:
        time.sleep(_TURN_SECONDS)


def _check_shape(data: bytes, max_depth: int, max_items: int, field: str) -> None:
    """Bound the depth and the count of items without parsing, from the punctuation alone."""
    if len(data) <= max_items and data.count(b"[") + data.count(b"{") <= max_depth:
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    structure = b"".join(marks.split(b'"')[::2]) if strings <= max_items else b""
    brackets = structure.translate(None, b",")
    if strings + max(brackets.count(1), brackets.count(255)) > max_items:
        problem = f"has more than {max_items} strings, arrays and objects"
        raise RequestError(field, f"{problem} (server.limits.json_items)")
    if len(structure) - len(brackets) >= (most := _VALUES_PER_ITEM * max_items):
        problem = f"has more than {most} values, {_VALUES_PER_ITEM} for each item allowed"
        raise RequestError(field, f"{problem} (server.limits.json_items)")
    depths = accumulate(array("b", brackets))
    if any(map(max_depth.__lt__, depths)):
        raise RequestError(field, f"nests deeper than {max_depth} (server.limits.json_depth)")
