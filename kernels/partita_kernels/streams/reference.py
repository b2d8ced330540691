from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Mixing:
    norm_eps: float
    eps: float  # keeps every gate and every sum above zero
    rounds: int  # Sinkhorn iterations; 0: the streams do not mix
    magnitude: float = 0.0  # of the write gates, if the streams do not mix; 0: it only reads


def read(
    streams: Tensor, weight: Tensor, bias: Tensor, scales: Tensor, mixing: Mixing
) -> tuple[Tensor, ...]:
    """A block's input [tokens, hidden], and then any `gates` that `write` takes.

    `streams` is [tokens, n, hidden]. The float32 `weight` [logits, n * hidden] turns their joint
    norm into logits: n for reading, n for writing and n * n for mixing. Each kind has a scale.
    """
    count, wide = streams.shape[1], streams.float()
    flat = wide.flatten(1)
    logits = flat @ weight.T * (flat.square().mean(1, keepdim=True) + mixing.norm_eps).rsqrt()

    def part(kind: int, size: int) -> Tensor:
        own = slice(kind * count, kind * count + size)
        return logits[:, own] * scales[kind] + bias[own]

    x = ((part(0, count).sigmoid() + mixing.eps)[:, None] @ wide)[:, 0].to(streams.dtype)
    if mixing.magnitude:
        return x, (mixing.magnitude * part(1, count).sigmoid() + mixing.eps)[:, None]
    if not mixing.rounds:
        return (x,)
    matrix = part(2, count * count).unflatten(1, (count, count)).softmax(2) + mixing.eps
    for step in range(2 * mixing.rounds - 1):  # the softmax was the first pass over the rows
        matrix /= matrix.sum(1 + step % 2, keepdim=True) + mixing.eps
    return x, torch.cat((2 * part(1, count).sigmoid()[:, None], matrix), dim=1)


def write(streams: Tensor, partials: Tensor, gates: Tensor) -> Tensor:
    """The streams after a block whose output is the sum of `partials` [tokens, partials, hidden].

    `gates` is float32 [tokens, 1 + n, n]: what each new stream takes of that, and of each old one.
    With its first row alone, each stream keeps itself.
    """
    branch = partials.sum(1, keepdim=True, dtype=torch.float32)
    if gates.shape[1] == 1:
        return (streams + gates.mT * branch).to(streams.dtype)
    return (gates.mT @ torch.cat((branch, streams.float()), 1)).to(streams.dtype)


def norm_streams(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """[tokens, n * hidden]: the RMS norm of each stream, times 1 + `weight` [n * hidden]."""
    wide = streams.float()
    unit = wide * (wide.square().mean(2, keepdim=True) + eps).rsqrt()
    return (unit.flatten(1) * (1 + weight.float())).to(streams.dtype)


def activate(partials: Tensor, streams: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Low-rank values [tokens, rank], and any `gates` for `write` from the n outputs after those.

    Their logits are the sum of `partials` [tokens, partials, outputs] over n.
    """
    logits = partials.sum(1, dtype=torch.float32) / streams.shape[1]
    low_rank, gates = F.silu(logits[:, :rank]).to(streams.dtype), logits[:, None, rank:]
    return (low_rank, 2 * gates.sigmoid()) if gates.numel() else (low_rank,)


def mix(streams: Tensor, logits: Tensor) -> Tensor:
    """[tokens, hidden]: the streams' mean, after the sigmoid of `logits` has gated each value."""
    return (logits.view_as(streams).float().sigmoid() * streams).mean(1).to(streams.dtype)
