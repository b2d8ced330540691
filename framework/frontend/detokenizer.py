"""Tokens to text as they arrive, at a constant cost a token."""

from codecs import utf_8_decode
from typing import Any

from framework.frontend.tokenizer import Pieces


class Detokenizer:
    __slots__ = ("_partial", "_pieces")

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._partial = b""  # the start of a character whose end has not come yet

    def add(self, tokens: list[int]) -> str:
        pieces: list[Any] = list(map(self._pieces.__getitem__, tokens))
        if not self._partial:
            try:
                return "".join(pieces)
            except TypeError:  # some piece is part of a character
                pass
        data = self._partial + b"".join([p.encode() if type(p) is str else p for p in pieces])
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character, as a whole decode would give."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
