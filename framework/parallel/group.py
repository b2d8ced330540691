"""The ranks that split each layer between them."""

from torch import Tensor

from framework.architecture import Shard


class Group:
    """One rank alone: its collectives have nothing to exchange."""

    shard = Shard()

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks. `x` may be overwritten."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        return x[None]

    def minimum(self, value: int) -> int:
        return value
