"""What the kernels share: finding a line of a cache, and rotating its trailing channels."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from partita_kernels.compressed_attention.reference import Lines


@dataclass(frozen=True)
class Head:
    dim: int
    width: int  # `dim`, padded
    pairs: int  # rotated


def table_of(lines: Lines) -> tuple[Any, ...]:
    """A kernel's arguments for the cache, its page table and that table's stride."""
    assert lines.cache.is_contiguous()
    return lines.cache, lines.lookup.pages, lines.lookup.pages.stride(0)


@triton.jit
def line_numbers(
    pages: tl.tensor, indices: tl.tensor, mask: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """As the reference's, in int64. `pages` is one request's row of the table."""
    lasts = (indices + 1) * RATIO - 1
    page = tl.load(pages + lasts // PAGE, mask, 0).to(tl.int64)
    return page * ((PAGE + RATIO - 1) // RATIO) + lasts % PAGE // RATIO


@triton.jit
def rotated_pairs(H: tl.constexpr) -> tl.tuple:
    """[1, H.width / 2], by pair of channels: its frequency's index, and whether it rotates."""
    pairs = tl.arange(0, H.width // 2)[None, :] - (H.dim // 2 - H.pairs)
    return pairs, (pairs >= 0) & (pairs < H.pairs)


@triton.jit
def load_angles(angles: tl.tensor, H: tl.constexpr) -> tl.tuple:
    pairs, rotates = rotated_pairs(H)
    return tl.load(angles + pairs, rotates, 1.0), tl.load(angles + H.pairs + pairs, rotates, 0.0)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def rms_normalize(x: tl.tensor, eps: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """Each row of x [*, H.width], whose padding is zero, over its root mean square."""
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / H.dim + eps)
