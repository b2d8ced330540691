"""Collectives between devices: NCCL on GPUs, where graphs can hold them, and gloo on the CPU."""

from collections import deque
from typing import Any

import torch.distributed as dist
from torch import Tensor

from framework.architecture import Shard
from framework.parallel.group import Group

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class DistributedGroup(Group):
    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self._ranks = ranks
        self.shard = Shard(ranks.rank(), ranks.size())

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        if (fused := self.fused) and x.ndim == 2 and x.dtype == fused.dtype and fused.takes(x):
            return fused.sum(x[:, None])
        dist.all_reduce(x, group=self._ranks)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.shard.size, *x.shape)
        _all_gather(out.view(-1), x.contiguous().view(-1), group=self._ranks)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[1:])
        _reduce_scatter(out.view(-1), x.contiguous().view(-1), group=self._ranks)
        return out

    def all_to_all(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group=self._ranks)
        return out


class Pipe:
    """From a rank to the one at its place in the next stage. Sending does not wait for it."""

    def __init__(self, pair: dist.ProcessGroup, depth: int) -> None:
        self._pair, self._depth = pair, depth
        self._sending: deque[Any] = deque()

    def send(self, x: Tensor) -> None:
        copy = x.clone()  # the next step overwrites `x`
        self._sending.append(dist.broadcast(copy, group=self._pair, group_src=0, async_op=True))
        if len(self._sending) > self._depth:
            self._sending.popleft().wait()

    def receive(self, out: Tensor) -> Tensor:
        dist.broadcast(out, group=self._pair, group_src=0)
        return out
