"""A checkpoint's tokenizer, through `tokenizers` alone: transformers would import torch."""

import copy
import json
import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers

from framework.checkpoint import read_optional
from framework.errors import CheckpointError
from framework.tokenizer_files import read_tokenizer
from framework.tokenizer_files.bpe import byte_spellings

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CHARS_PER_TOKEN = 8  # above most texts', so a prompt that fits is seldom tokenised twice
_CUT_SLACK = 64  # tokens that a text may gain by being cut short
_ALPHABET = {spelling: byte for byte, spelling in byte_spellings().items()}
_ALL_CORES = threading.Lock()  # one batch at a time, or each would end as late as the last


class Pieces(dict[int, str | bytes]):
    """What each token adds to a text: bytes if it is not whole characters. Filled on use."""

    def __init__(self, tokenizer: "Tokenizer", hidden: Collection[int]) -> None:
        super().__init__(dict.fromkeys(hidden, ""))
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> str | bytes:
        data = self._tokenizer.token_bytes(token)
        try:
            self[token] = data.decode()
        except UnicodeDecodeError:
            self[token] = data
        return self[token]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path, text = folder / "tokenizer.json", read_tokenizer(folder)
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a tokenizer: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.config = read_optional(folder / "tokenizer_config.json")
        self.named_tokens = _named_tokens(
            read_optional(folder / "special_tokens_map.json") | self.config
        )
        added = self._backend.get_added_tokens_decoder()
        self._added = {token: entry.content for token, entry in added.items()}
        self.added_ids = {content: token for token, content in self._added.items()}
        self._special = {token for token, entry in added.items() if entry.special}
        decoder = self._backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        # SentencePiece spells a text's first word with a space, and its decoder takes that off.
        self.strips_first_space = bool(decoder and decoder.decode(["▁a"]) == "a")
        self._missing_bos = self._find_missing_bos()
        self._pieces: dict[tuple[bool, tuple[str, ...]], Pieces] = {}

    @property
    def eos_id(self) -> int | None:
        name = self.named_tokens.get("eos_token")
        return self._backend.token_to_id(name) if name else None

    @property
    def control_tokens(self) -> list[str]:
        """The special tokens, and added tokens like `<tool_call>` that are not marked special."""
        return [
            text
            for token, text in self._added.items()
            if token in self._special or text[:1] + text[-1:] in ("<>", "[]")
        ]

    def special_in(self, texts: Collection[str]) -> dict[int, str]:
        """The special tokens whose spelling is part of one of `texts`."""
        spelt = ((token, self._added[token]) for token in self._special)
        joined = "\0".join(texts)
        return {token: text for token, text in spelt if text in joined}

    def is_special(self, token: int) -> bool:
        return token in self._special

    def dropping(self, character: str) -> "Tokenizer":
        """A copy that deletes this character from a text, once it has found the control tokens."""
        values, controls = json.loads(self._backend.to_str()), set(self.control_tokens)
        for entry in values["added_tokens"]:
            entry["normalized"] &= entry["content"] not in controls
        drop = {"type": "Replace", "pattern": {"String": character}, "content": ""}
        steps = [drop, *filter(None, [values["normalizer"]])]
        values["normalizer"] = {"type": "Sequence", "normalizers": steps}
        other = copy.copy(self)
        other._backend = tokenizers.Tokenizer.from_str(json.dumps(values))
        return other

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return self._missing_bos + ids if add_special_tokens and self._missing_bos else ids

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens, and on all cores."""
        with _ALL_CORES:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        return self._backend.encode(first, second)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the start of `text` is too long already, so that the rest need not be read."""
        size = (tokens + _CUT_SLACK) * _CHARS_PER_TOKEN
        while size < len(text):
            if len(self.encode(text[:size], False)) > tokens + _CUT_SLACK:
                return True
            size *= 4
        return False

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        texts: list[str] = self._backend.decode_batch(
            [ids], skip_special_tokens=skip_special_tokens
        )
        return texts[0]

    def pieces(self, skip_special_tokens: bool, keep: tuple[str, ...] = ()) -> Pieces:
        key = skip_special_tokens, keep
        if key not in self._pieces:
            hidden = self._special - {self.added_ids.get(marker) for marker in keep}
            self._pieces[key] = Pieces(self, hidden if skip_special_tokens else ())
        return self._pieces[key]

    def token_bytes(self, token: int) -> bytes:
        """What `token` spells in the middle of a text. The model's padding ids spell nothing."""
        if token in self._added:
            return self._added[token].encode()
        name: str = self._backend.id_to_token(token) or ""
        if self._byte_level:
            try:
                return bytes(map(_ALPHABET.__getitem__, name))
            except KeyError:
                return name.encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # Decoders strip a space from a text's first token, so another one goes before it.
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", name])[1:] if decoder else f" {name}"
        return text.encode() if name else b""

    def _find_missing_bos(self) -> list[int]:
        """Some checkpoints ask for BOS in tokenizer_config.json alone."""
        bos = self._backend.token_to_id(self.named_tokens.get("bos_token", ""))
        if bos is None or self.config.get("add_bos_token") is not True:
            return []
        return [] if bos in self._backend.encode("").ids else [bos]


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """bos_token and its kin, which chat templates read."""
    contents = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    return {key: content for key, content in contents.items() if isinstance(content, str)}
