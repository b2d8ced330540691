"""What a layer keeps between steps, on one rank."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from framework.arithmetic import cdiv
from framework.spec.tensors import DTYPE_BYTES


class LatentHead(NamedTuple):
    """The widths of a head under MLA: the two parts of its key, and its value."""

    plain_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class Paged:
    """Keys and values for each token. With a `window`, older pages are given back."""

    recurrent: ClassVar[bool] = False
    attended: ClassVar[bool] = True  # by an attention backend

    heads: int  # query heads
    kv_heads: int
    head_dim: int  # the latent's width under MLA
    window: int | None = None
    latent: LatentHead | None = None
    value_dim: int | None = None  # if not `head_dim`; a value then follows its key in one line
    shared_with: str | None = None  # an earlier layer's cache, which this one only reads
    top_k: int | None = None  # a token reads only so many, which an indexer chooses

    @property
    def planes(self) -> int:
        """One each for keys and values, or one for both, since planes must be equally wide."""
        return 1 if self.latent or self.value_dim else 2

    @property
    def width(self) -> int:
        return self.head_dim + (self.latent.rope_dim if self.latent else self.value_dim or 0)

    @property
    def token_values(self) -> int:
        return self.planes * self.kv_heads * self.width

    def lines(self, tokens: int) -> int:
        """The lines in a page of `tokens` tokens."""
        return tokens

    def piece_bytes(self, page_size: int, dtype: str, fp8: bool) -> list[int]:
        """The pieces of one block."""
        value_bytes = 1 if fp8 else DTYPE_BYTES[dtype]
        return [self.kv_heads * self.lines(page_size) * self.width * value_bytes] * self.planes

    def decode_bytes(self, context: int, dtype: str, fp8: bool) -> int:
        """What one decode reads and writes."""
        read = min(context, self.window or context, self.top_k or context)
        return sum(self.piece_bytes(read, dtype, fp8))


@dataclass(frozen=True, kw_only=True)
class IndexKeys(Paged):
    """An indexer's key for each token, with no value."""

    attended: ClassVar[bool] = False

    @property
    def planes(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class Lines(Paged):
    """A line for every `ratio` tokens, in the page of the last of them. Its layer reads it."""

    attended: ClassVar[bool] = False

    heads: int = 1
    kv_heads: int = 1
    parts: int = 1  # of a line, each `head_dim` wide
    ratio: int = 1

    @property
    def planes(self) -> int:
        return 1

    @property
    def width(self) -> int:
        return self.parts * self.head_dim

    @property
    def token_values(self) -> int:
        return cdiv(self.width, self.ratio)

    def lines(self, tokens: int) -> int:
        return cdiv(tokens, self.ratio)

    def decode_bytes(self, context: int, dtype: str, fp8: bool) -> int:
        read = min(context, self.window or context, (self.top_k or context) * self.ratio)
        return sum(self.piece_bytes(read, dtype, fp8))


@dataclass(frozen=True)
class State:
    """One tensor for each request. It starts as zeros."""

    recurrent: ClassVar[bool] = True
    window: ClassVar[None] = None
    shared_with: ClassVar[None] = None

    shape: tuple[int, ...]
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # None: the model's

    def piece_bytes(self, page_size: int, dtype: str, fp8: bool) -> list[int]:
        return [math.prod(self.shape) * DTYPE_BYTES[self.dtype or dtype]]

    def decode_bytes(self, context: int, dtype: str, fp8: bool) -> int:
        return 2 * sum(self.piece_bytes(1, dtype, fp8))


CacheSpec = Paged | State
