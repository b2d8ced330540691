"""Bytes and numbers between the ranks' hosts, over gloo. Nothing is pickled."""

import torch
import torch.distributed as dist

FRAME_BYTES = 4096  # most steps fit, so they take one broadcast
HEADER_BYTES = 8


class Broadcast:
    """Messages, in order, from one rank of a group to the others. Sending does not wait."""

    def __init__(self, ranks: dist.ProcessGroup, sender: int) -> None:
        self._ranks, self._sender = ranks, sender

    def send(self, message: bytes) -> None:
        framed = bytearray(len(message).to_bytes(HEADER_BYTES) + message).ljust(FRAME_BYTES)
        data = torch.frombuffer(framed, dtype=torch.uint8).clone()
        for part in (data[:FRAME_BYTES], data[FRAME_BYTES:]):
            if len(part):
                dist.broadcast(part, self._sender, self._ranks, async_op=True)

    def receive(self) -> bytes:
        data = self._read(FRAME_BYTES)
        end = HEADER_BYTES + int.from_bytes(data[:HEADER_BYTES])
        if end > FRAME_BYTES:
            data += self._read(end - FRAME_BYTES)
        return data[HEADER_BYTES:end]

    def _read(self, size: int) -> bytes:
        data = torch.empty(size, dtype=torch.uint8)
        dist.broadcast(data, self._sender, self._ranks)
        return data.numpy().tobytes()


class HostGroup:
    """A blocking all-gather of numbers or bytes among a group's ranks."""

    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self._ranks = ranks

    def share_numbers(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, every rank's value."""
        return torch.stack(self._share(torch.tensor(numbers)), dim=1).tolist()

    def share_bytes(self, message: bytes) -> list[bytes]:
        (sizes,) = self.share_numbers(len(message))
        parts = self._share(
            torch.frombuffer(bytearray(message.ljust(max(sizes))), dtype=torch.uint8)
        )
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    def _share(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._ranks.size())]
        dist.all_gather(parts, own, self._ranks)
        return parts
