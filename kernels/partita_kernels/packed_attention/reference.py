import itertools
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

WIDEST_FLASH_HEAD = 256


class Packing(NamedTuple):
    lengths: list[int]
    bounds: Tensor  # int32 [sequences + 1]

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> Self:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        if device.type == "cuda":  # a copy from unpinned memory would wait for the stream
            bounds = bounds.pin_memory().to(device, non_blocking=True)
        return cls(lengths, bounds)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    scale: float,
    reach: int | None = None,
) -> Tensor:
    """All are [tokens, heads, dim]. With a `reach`, a token sees only so many on each side."""
    if not _suits_flash(queries):
        return attend_in_turn(queries, keys, values, packing, scale, reach)
    bounds, longest = packing.bounds, max(packing.lengths)
    # The operator behind torch's `varlen_attn`, whose own parameters change with each release.
    return torch.ops.aten._flash_attention_forward(
        *(queries, keys, values, bounds, bounds, longest, longest),
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=reach,
        window_size_right=reach,
    )[0]


def attend_in_turn(
    queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, scale: float, reach: int | None
) -> Tensor:
    """`attend`, with a call for each sequence."""
    out = queries.new_empty(queries.shape)
    pieces = (
        x.transpose(0, 1)[None].split(packing.lengths, 2) for x in (queries, keys, values, out)
    )
    for q, k, v, target in zip(*pieces, strict=True):
        seen = None
        if reach is not None and (length := q.shape[2]) > reach + 1:
            seen = q.new_ones(length, length, dtype=torch.bool).tril_(reach).triu_(-reach)
        target.copy_(F.scaled_dot_product_attention(q, k, v, seen, scale=scale))
    return out


def _suits_flash(queries: Tensor) -> bool:
    dim = queries.shape[2]
    if not queries.is_cuda or queries.itemsize != 2 or dim % 8 or dim > WIDEST_FLASH_HEAD:
        return False
    return torch.cuda.get_device_capability(queries.device) >= (8, 0)
