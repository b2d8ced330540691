"""A rank's place in a trainer's process group, apart from torch's own registry of groups."""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.control import JoinTrainer
from framework.errors import PartitaError

BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class Trainer:
    """The group's rank 0 holds the store, and broadcasts."""

    def __init__(self, group: JoinTrainer, rank: int, device: torch.device) -> None:
        self.device = device if group.backend == "nccl" else torch.device("cpu")
        self._timeout = timedelta(seconds=group.seconds)
        try:
            store: dist.Store = dist.TCPStore(
                group.host, group.port, group.size, timeout=self._timeout
            )
            # The keys of SGLang's init_custom_process_group, which trainers have copied.
            for prefix in (group.name, f"{group.name}/", f"{self.device.type}/"):
                store = dist.PrefixStore(prefix, store)
            place = (store, group.first_rank + rank, group.size, self._timeout)
            self._ranks = _nccl(*place) if group.backend == "nccl" else _gloo(*place)
        except RuntimeError as error:
            raise PartitaError(
                f"could not join the trainer at {group.host}:{group.port} within "
                f"{group.seconds:g} s ({str(error).splitlines()[0]})"
            ) from None

    def receive(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            data = tensor if tensor.is_cuda else tensor.view(-1).view(torch.uint8)  # gloo lacks FP8
            self._ranks.broadcast([data], dist.BroadcastOptions()).wait(self._timeout)

    def leave(self) -> None:
        with suppress(RuntimeError):  # a failed transfer may have ended it already
            self._ranks.abort()


def _gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # Read as the group is made. Otherwise, a trainer's death would end this process too.
    before, os.environ[BLOCKING_WAIT] = os.environ.get(BLOCKING_WAIT, "0"), "1"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        os.environ[BLOCKING_WAIT] = before
