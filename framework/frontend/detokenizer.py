"""Tokens to text as they arrive, at a constant cost a token."""

from codecs import utf_8_decode

from framework.frontend.tokenizer import Pieces


class Detokenizer:
    __slots__ = ("_partial", "_pieces")

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._partial = b""  # the start of a character whose end has not come yet

    def add(self, token: int) -> str:
        piece = self._pieces[token]
        if isinstance(piece, str):
            if not self._partial:
                return piece
            piece = piece.encode()
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character, as a whole decode would give."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
