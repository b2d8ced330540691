"""MLA's keys and values, made from cached latents for a step's prefills."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from partita_kernels.attention.items import Items, load_item
from partita_kernels.gpu import current_gpu
from partita_kernels.launch import await_inputs, launch, padded_width
from partita_kernels.operands import cdiv

LINES = 128  # in an item


@dataclass(frozen=True)
class _Variant:
    m: int
    n: int
    k: int
    blocks: int  # the programs of one item
    outputs: int
    latent: int
    rope: int
    rope_block: int
    page: int


# For each item, lines `first` on of `out` and `rope` stand for its row's last `count` tokens
# before `end`. All tensors are contiguous. Grid: any (programs,).
#
#   cache [slots, latent + rope], up [outputs, latent], out [*, outputs], rope [*, rope]
@triton.jit(do_not_specialize=["row_pages"])
def _expand(
    cache: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rope: tl.tensor,
    items: tl.tensor,
    used: tl.tensor,
    page_table: tl.tensor,
    row_pages: tl.tensor,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    KIND: tl.constexpr = out.dtype.element_ty
    programs = tl.load(used) * V.blocks
    await_inputs(OVERLAP)
    for program in tl.range(tl.program_id(0), programs, tl.num_programs(0), disable_licm=True):
        first, count, row, _, end, _ = load_item(items, program, V)
        block, across = program % V.blocks, tl.cdiv(V.outputs, V.n)
        lanes = block // across * V.m + tl.arange(0, V.m)
        columns = block % across * V.n + tl.arange(0, V.n)
        places = end - count + tl.minimum(lanes, count - 1)
        pages = tl.load(page_table + row.to(tl.int64) * row_pages + places // V.page)
        entries = cache + (pages.to(tl.int64) * V.page + places % V.page) * (V.latent + V.rope)
        weights = up + tl.minimum(columns, V.outputs - 1) * V.latent
        total = tl.zeros((V.m, V.n), tl.float32)
        for k in range(0, V.latent, V.k):
            channels = k + tl.arange(0, V.k)[None, :]
            latents = tl.load(entries[:, None] + channels, channels < V.latent, 0.0).to(KIND)
            w = tl.load(weights[:, None] + channels, channels < V.latent, 0.0)
            total = tl.dot(latents, w.T, total, input_precision="ieee")
        lines, live = (first + lanes).to(tl.int64)[:, None], (lanes < count)[:, None]
        tl.store(out + lines * V.outputs + columns, total, live & (columns < V.outputs))
        if block % across == 0:
            turned = tl.arange(0, V.rope_block)[None, :]
            part = tl.load(entries[:, None] + V.latent + turned, turned < V.rope, 0.0)
            tl.store(rope + lines * V.rope + turned, part.to(KIND), live & (turned < V.rope))


def expand(
    cache: Tensor, up: Tensor, items: Items, page_table: Tensor, out: Tensor, rope: Tensor
) -> None:
    """`cache` is [pages, 1, page, latent + rope], and `up` [heads, key and value, latent]."""
    assert cache.is_contiguous() and up.is_contiguous()
    gpu, outputs, turned = current_gpu(), out.shape[1], rope.shape[1]
    m, n, k = (32, 32, 32) if up.itemsize == 4 else (LINES if gpu.sm == 90 else 64, 128, 64)
    blocks = LINES // m * cdiv(outputs, n)
    sizes = (outputs, up.shape[2], turned, padded_width(turned), cache.shape[2])
    launch(
        _expand,
        (min(items.usual * blocks, 2 * gpu.sms),),
        *(cache, up, out, rope, items.table, items.used, page_table, page_table.stride(0)),
        _Variant(m, n, k, blocks, *sizes),
        num_stages=3,
    )
