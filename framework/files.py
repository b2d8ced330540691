"""Reading users' text and JSONL files, and writing results."""

import codecs
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from framework.errors import ConfigError, PartitaError

# UTF-32's marks start like UTF-16's, so they are tried first.
MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_as_utf8(path: str | Path, key: str) -> bytes:
    """`key` is the config key that named the file. Only UTF-16 and UTF-32 are converted."""
    try:
        data = Path(path).read_bytes()
        marked = (name for name, marks in MARKED_ENCODINGS.items() if data.startswith(marks))
        return data.decode(encoding).encode() if (encoding := next(marked, None)) else data
    except OSError as error:
        raise ConfigError(f"{key}={path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{key}={path} is not valid {error.encoding}; save it as UTF-8") from None


def read_text(path: str, key: str) -> str:
    data = read_as_utf8(path, key)
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{key}={path}, line {line}: not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{key}={path} is not UTF-8 text; save it as UTF-8, uncompressed")
    # Files joined by `cat` have a byte order mark each, and DOS tools end theirs with ^Z.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if not text.strip():
        raise ConfigError(f"{key}={path} is empty")
    return text


def read_jsonl(path: str, key: str) -> Iterator[tuple[str, Any]]:
    """For each line: how an error names it, and its value."""
    for number, line in enumerate(read_text(path, key).split("\n"), 1):
        if line.strip():
            place = f"{key}={path}, line {number}"
            try:
                yield place, msgspec.json.decode(line.strip())
            except (msgspec.DecodeError, RecursionError) as error:
                hint = " (jq -c '.[]' splits an array)" if line.strip() == "[" else ""
                raise ConfigError(
                    f"{place}: {error}; put one JSON value on each line{hint}"
                ) from None


def write_whole(path: Path, data: bytes) -> None:
    """An interruption leaves the earlier file, never half of the new one."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(data)
            return
        path = path.resolve()
        # Not named by process id: containers that share a volume have the same ones.
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PartitaError(f"{path} cannot be written: {error.strerror}") from None


def write_json(path: Path, value: Any) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def triton_folder(cache_dir: str) -> Path:
    return Path(cache_dir, "triton")


def tuned_folder(cache_dir: str) -> Path:
    return Path(cache_dir, "tuned")


def check_distinct(output: str | None, *inputs: str | None) -> None:
    for each in filter(None, inputs):
        if output and os.path.realpath(each) == os.path.realpath(output):
            raise ConfigError(f"output={output} is also an input; use another file")
