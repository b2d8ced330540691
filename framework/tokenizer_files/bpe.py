"""What the converters share: merges, added tokens, and the outline of a tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from framework.checkpoint import read_optional
from framework.errors import CheckpointError

MOST_UNNAMED_IDS = 100_000


class NoTokenizer(CheckpointError):
    """The checkpoint has no tokenizer whose rules are known. Token ids can still be served."""


class Added(msgspec.Struct):
    content: str
    special: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


def byte_spellings() -> dict[int, str]:
    """Byte-level BPE keeps printable bytes, and spells the others from U+0100 on."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = sorted(set(range(256)) - set(kept))
    return {byte: chr(byte) for byte in kept} | {b: chr(256 + i) for i, b in enumerate(moved)}


def merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, ordered by the rank of the result.

    Both formats merge the neighbours whose result ranks lowest, and among equals go from the left.
    So of the ways to make one token, that with the longest left part comes first.
    """
    cuts = sorted(
        (rank, -cut, cut - len(token), token)
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    )
    return [(token[:-back], token[-back:]) for _, back, _, token in cuts]


def own_class(settings: Mapping[str, Any]) -> str | None:
    """The class in the checkpoint's code that transformers would run, if there is one."""
    named = settings.get("auto_map")
    named = named.get("AutoTokenizer") if isinstance(named, dict) else named
    return next(map(str, filter(None, named)), None) if isinstance(named, list) else None


def added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, Added]:
    try:
        older = msgspec.convert(read_optional(folder / "added_tokens.json"), dict[str, int])
        listed = settings.get("added_tokens_decoder") or {}
        newer = msgspec.convert(listed, dict[int, Added], str_keys=True)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{folder} lists its added tokens wrongly: {error}") from None
    return {id: Added(content) for content, id in older.items()} | newer


def outline(tokens: list[str], added: dict[int, Added], **model: Any) -> dict[str, Any]:
    """`tokenizers` would renumber added tokens, so they join the vocabulary, with no gaps."""
    size = max(len(tokens), max(added, default=0) + 1)
    if min(added, default=0) < 0 or size > len(tokens) + len(added) + MOST_UNNAMED_IDS:
        raise ValueError("its added tokens have ids far outside its vocabulary")
    added = {id: Added(f"<|reserved_token_{id}|>") for id in range(len(tokens), size)} | added
    vocabulary: dict[str, int] = {}
    for id in range(size):
        token = added[id].content if id in added else tokens[id]
        if vocabulary.setdefault(token, id) != id:
            raise NoTokenizer(f"gives {token!r} the ids {vocabulary[token]} and {id}")
    return {
        "version": "1.0",
        "added_tokens": [{"id": id} | msgspec.to_builtins(added[id]) for id in sorted(added)],
        "model": {"type": "BPE", "vocab": vocabulary} | model,
    }
