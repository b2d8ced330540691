"""A mixture of experts: the router, and the layer that joins it to the experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.layers.base import Composite, Layer, Parameter
from framework.layers.context import Batch, Context
from framework.layers.linear import Linear
from framework.layers.mlp.layer import MlpLayer
from framework.layers.moe.dispatch import ParallelExperts
from framework.layers.moe.experts import Experts
from framework.layers.moe.spec import Moe
from partita_kernels.operands import Activations
from partita_kernels.routing.reference import Rule

PREFETCH_TOKENS = 512  # the norm and router of a larger step keep the memory busy themselves


def _shared_slots(spec: Moe, context: Context) -> int:
    """How many more routed experts the shared MLP can be cut into, which saves its launches."""
    if spec.shared is None or spec.latent or spec.shared.width % spec.width or spec.shared.bias:
        return 0
    if spec.routing.weighs_inputs or spec.bias or spec.shared.activation != spec.activation:
        return 0
    routed, shared = spec.expert(0), spec.shared
    formats = [
        (context.format_of(m.gate_up), context.format_of([m.down])) for m in (routed, shared)
    ]
    cuts_blocks = any(spec.width % format.column_block for format in formats[0])
    if formats[0] != formats[1] or (cuts_blocks and shared.width > spec.width):
        return 0
    return shared.width // spec.width


class Router(Composite):
    def __init__(self, spec: Moe, context: Context, shared: int) -> None:
        self._ops = context.ops
        self._linear = Linear(context, *filter(None, (spec.router, spec.shared_gate)))
        vectors = [Parameter(context, v) if v else None for v in (spec.correction, spec.gains)]
        self._bias, self._gains = (vector.values if vector else None for vector in vectors)
        self.parts = [self._linear, *filter(None, vectors)]
        routing = spec.routing
        self.choices = routing.top_k + shared
        self._rule = Rule(
            experts=spec.experts,
            top_k=routing.top_k,
            sigmoid=routing.scores == "sigmoid",
            normalize=routing.normalize,
            scale=routing.scale,
            logit_gain=routing.logit_gain,
            groups=routing.groups,
            top_groups=routing.top_groups,
            group_score_terms=routing.group_score_terms,
            shared=shared,
            shared_gate=spec.shared_is_gated,
        )

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Fill `ids`, and return their weights and the partials of the logits."""
        partials = self._linear.partials(Activations(x), precise=True)
        route = self._ops.routing.route
        return route(partials, self._bias, batch.live, self._rule, ids, gains=self._gains), partials


def _split_experts(spec: Moe, context: Context, shared: int) -> Experts:
    """This rank's part of every expert. Slices of the shared MLP follow the routed ones."""
    slots = [(spec.expert(index), 0) for index in range(spec.experts)]
    if spec.shared:
        slots += [(spec.shared, piece * spec.width) for piece in range(shared)]
    return Experts(spec, context, slots, spec.expert(0).down.columns(context.group.shard))


class MoeLayer(Layer):
    keep_plain = True  # for the router
    router_class: Callable[..., Router] = Router

    def __init__(self, spec: Moe, context: Context) -> None:
        self._spec, self._ops, self._dtype, self.moe = spec, context.ops, context.dtype, self
        self.index = 0  # among the stage's MoE layers
        parallelism = context.expert_parallel
        shared = 0 if parallelism else _shared_slots(spec, context)
        self.router = self.router_class(spec, context, shared)
        self.parallel = ParallelExperts(spec, context, parallelism) if parallelism else None
        self._experts = (
            self.parallel.own if self.parallel else _split_experts(spec, context, shared)
        )
        self._shared = MlpLayer(spec.shared, context) if spec.shared and not shared else None
        self._latent = [Linear(context, projection) for projection in spec.latent_projections]
        self.parts = list(filter(None, (self.router, self._experts, self._shared, *self._latent)))
        first = self._latent[0] if self._latent else self._experts.gate_up
        self.encoding = "plain" if spec.routing.weighs_inputs else first.encoding
        self.row_wise = not self.parallel

    def chosen(self, expert_ids: Tensor, tokens: int) -> Tensor:
        """This layer's [tokens, choices] within `Batch.expert_ids`."""
        return expert_ids[self.index, : tokens * self.router.choices].view(tokens, -1)

    def prefetch(self, tokens: int) -> None:
        """Fetch the first experts while the router runs, if it is likely to choose them."""
        if self._spec.experts <= tokens * self._spec.routing.top_k and tokens <= PREFETCH_TOKENS:
            self._ops.prefetch.begin(self._experts.gate_up.values)

    def __call__(self, x: Activations, batch: Batch, routed_by: Tensor | None = None) -> Tensor:
        """`routed_by` is the router's input, if that is not the experts'."""
        plain = x.operand("plain")
        ids = self.chosen(batch.expert_ids, len(plain))
        weights, logit_partials = self.router(plain if routed_by is None else routed_by, batch, ids)
        encoding = self._experts.gate_up.encoding
        if self._spec.routing.weighs_inputs:
            weighted = torch.mul(plain, weights, out=torch.empty_like(plain))
            x = self._ops.activation_quant.quantize(weighted, encoding)._replace(plain=weighted)
            weights = torch.ones_like(weights)
        if self._latent:
            x = self._ops.activation_quant.quantize(self._latent[0](x), encoding)
        if self.parallel:
            partials = self.parallel(x, ids, weights, batch.dispatcher)
        else:
            partials = self._experts(x, ids, weights)
        if self._latent:  # it is linear, so each rank may widen its own part of the sum
            summed = self._ops.norm.sum_partials(partials, self._dtype)
            partials = self._latent[1].partials(Activations(summed))
        if self._shared is None:
            return partials
        shared = self._shared(
            self._ops.activation_quant.quantize(plain, self._shared.encoding), batch
        )
        if self._spec.shared_is_gated:
            shared = shared * logit_partials[..., -1].sum(1).sigmoid()[:, None, None]
        return torch.cat((partials, shared.to(partials.dtype)), dim=1)
