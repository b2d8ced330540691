"""The ranks that split a layer, as they set up memory that all of their GPUs can write."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from framework.errors import PartitaError
from framework.parallel.hosts import HostGroup
from framework.processes import waiting

T = TypeVar("T")

RENDEZVOUS = timedelta(seconds=30)  # the ranks enter it together, so only a failure takes long

_held: list[object] = []  # the views that `get_buffer` returns own nothing


class SetupFailed(PartitaError):
    """Raised on every rank, with the same message."""


class StageRanks(NamedTuple):
    devices: dist.ProcessGroup
    hosts: HostGroup
    store: dist.Store  # that the groups were made from

    def share_numbers(self, number: int) -> list[int]:
        with waiting():
            return self.hosts.share_numbers(number)[0]

    def attempt(self, what: str, action: Callable[[], T]) -> T:
        """Each rank acts, and then waits for the others. If one fails, all do."""
        failure = ""
        try:
            result = action()
        except Exception as error:  # torch's drivers and Triton's compiler raise many kinds
            line = str(error).strip().partition("\n")[0] or type(error).__name__
            failure = f"rank {self.devices.rank()} could not {what}: {line}"
        with waiting():
            failures = self.hosts.share_bytes(f"{failure}\n".encode())
        if first := next(filter(None, map(bytes.strip, failures)), None):
            raise SetupFailed(first.decode())
        return result

    def symmetric_memory(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """A buffer on each rank's GPU, by rank. They last as long as the process."""
        indices = self.share_numbers(device.index)

        def allocate() -> Tensor:
            from torch.distributed import _symmetric_memory

            for peer in set(indices) - {device.index}:
                if not torch.cuda.can_device_access_peer(device.index, peer):
                    raise PartitaError(f"GPU {device.index} has no peer access to GPU {peer}")
            return _symmetric_memory.empty(shape, dtype=dtype, device=device)

        def connect() -> list[Tensor]:
            from torch.distributed import _symmetric_memory

            # Otherwise a rank that fails leaves the others waiting on the store.
            usual = self.store.timeout  # type: ignore[attr-defined]
            self.store.set_timeout(RENDEZVOUS)
            try:
                handle = _symmetric_memory.rendezvous(own, self.devices)
            finally:
                self.store.set_timeout(usual)
            _held.append((own, handle))
            return [handle.get_buffer(rank, shape, dtype) for rank in range(len(indices))]

        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # unused, and it may fail
        own = self.attempt("allocate symmetric memory", allocate)
        return self.attempt("map its peers' memory", connect)
