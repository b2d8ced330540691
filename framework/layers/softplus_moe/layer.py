import torch
from torch import Tensor

from framework.errors import CheckpointError
from framework.layers.context import Batch, Context
from framework.layers.moe.layer import MoeLayer, Router
from framework.layers.softplus_moe.spec import SoftplusMoe
from framework.spec.tensors import Vector
from framework.weights.source import Source
from partita_kernels.operands import Activations
from partita_kernels.softplus_routing.reference import pack_table


class ExpertTable:
    """Each token's experts, as the router's kernel reads them."""

    def __init__(self, context: Context, spec: Vector, experts: int) -> None:
        self._spec, self._experts = spec, experts
        self.values = torch.empty(spec.shape, dtype=torch.int32, device=context.device)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def load(self, source: Source) -> None:
        name, experts = self._spec.name, self._experts
        if not source.has(name):
            return
        table = source.vector(name, self.values.numel())
        if table.is_floating_point():  # random weights, which should reach every expert
            table = table.argsort() % experts
        if not 0 <= table.min() <= table.max() < experts:
            raise CheckpointError(f"{name} names an expert that is not among the {experts}")
        self.values.copy_(pack_table(table.reshape(self.values.shape), experts))


class SoftplusRouter(Router):
    def __init__(self, spec: SoftplusMoe, context: Context, shared: int) -> None:
        super().__init__(spec, context, shared)
        self._kernels = context.ops.module("softplus_routing")
        self._table = ExpertTable(context, spec.table, spec.experts) if spec.table else None
        self.parts = [*self.parts, *filter(None, [self._table])]

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> tuple[Tensor, Tensor]:
        partials, hashed = self._linear.partials(Activations(x), precise=True), {}
        if self._table:
            hashed = {"table": self._table.values, "tokens": batch.caches.token_ids()}
        weights = self._kernels.route(partials, self._bias, batch.live, self._rule, ids, **hashed)
        return weights, partials


class SoftplusMoeLayer(MoeLayer):
    router_class = SoftplusRouter

    def __init__(self, spec: SoftplusMoe, context: Context) -> None:
        super().__init__(spec, context)
        self.row_wise = self.row_wise and not spec.reads_token_ids
