"""The ranks that split each layer between them."""

from typing import TYPE_CHECKING

from torch import Tensor

from framework.architecture import Shard

if TYPE_CHECKING:  # it imports Triton
    from partita_kernels.all_reduce.fused import FusedAllReduce


class Group:
    """One rank alone: its collectives have nothing to exchange."""

    shard = Shard()
    fused: "FusedAllReduce | None" = None  # for small steps, if start-up has chosen it

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks. `x` may be overwritten."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        return x[None]

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's entry of `x` [ranks, ...], summed over ranks."""
        return x[0]

    def all_to_all(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send `sent[r]` rows to rank r and get `received[r]` from it; by default, equal parts."""
        return x
