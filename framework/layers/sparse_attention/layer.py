from torch import Tensor

from framework.layers.base import Composite, Parameter, input_for
from framework.layers.context import Batch, Context, PagedView, RopeTable
from framework.layers.linear import Linear
from framework.layers.mla.layer import LatentAttentionLayer, Latents
from framework.layers.sparse_attention.spec import GatedSparseAttention, Indexer, SparseAttention
from partita_kernels.operands import Activations


class IndexerLayer(Composite):
    def __init__(self, spec: Indexer, rope: RopeTable, context: Context) -> None:
        self._spec, self._rope, self._kernels = spec, rope, context.ops.module("indexer")
        self.query, self.key = Linear(context, spec.query), Linear(context, spec.key)
        self._head_weights = Linear(context, spec.head_weights)
        self._norm = [Parameter(context, vector) for vector in spec.key_norm]
        self.parts = (self.query, self.key, self._head_weights, *self._norm)

    def store(self, x: Activations, batch: Batch) -> PagedView:
        spec, cache = self._spec, batch.caches.paged(self._spec.name, self._rope)
        self._kernels.norm_rope_and_store(
            self.key(x),
            cache.angles,
            cache.slots,
            cache.planes[0],
            norm=tuple(parameter.values for parameter in self._norm),
            eps=spec.norm_eps,
            interleaved=spec.interleaved,
        )
        return cache

    def choose(self, x: Tensor, compressed: Activations, cache: PagedView, top_k: int) -> Tensor:
        """The publisher scales the scores by positive constants, which change no choice."""
        spec = self._spec
        chosen: Tensor = self._kernels.choose(
            self.query(compressed).unflatten(1, (spec.heads, spec.head_dim)),
            self._head_weights.partials(Activations(x), precise=True),
            cache.angles,
            cache.planes[0],
            cache.lookup,
            top_k=top_k,
            interleaved=spec.interleaved,
        )
        return chosen


class SparseAttentionLayer(LatentAttentionLayer):
    def __init__(self, spec: SparseAttention, context: Context) -> None:
        super().__init__(spec, context)
        self._top_k, self._indexer = spec.top_k, None
        if spec.indexer:
            rope = context.rope(spec.indexer.rope or spec.rope)
            self._indexer = IndexerLayer(spec.indexer, rope, context)
            self.parts = (*self.parts, self._indexer)
            self.keep_plain = self._keeps_plain_queries = True

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        spec, stored = self._spec, super().store(x, batch)
        if indexer := self._indexer:
            assert self._query_up and stored.compressed
            keys = indexer.store(input_for(indexer.key, x, self.encoding), batch)
            compressed = input_for(indexer.query, stored.compressed, self._query_up[1].encoding)
            chosen = indexer.choose(x.operand("plain"), compressed, keys, self._top_k)
            batch.caches.set_choice(chosen)
        attended = batch.caches.over_choice(spec.name).attend_latent(
            *stored[:3], stored.cache.planes[0], self._up, self._softmax
        )
        return self._partials(self._gated(attended, x), batch)

    def store(self, x: Activations, batch: Batch) -> Latents:
        if indexer := self._indexer:
            indexer.store(input_for(indexer.key, x, self.encoding), batch)
        return super().store(x, batch)

    def _gated(self, attended: Tensor, x: Activations) -> Tensor:
        return attended


class GatedSparseLayer(SparseAttentionLayer):
    def __init__(self, spec: GatedSparseAttention, context: Context) -> None:
        super().__init__(spec, context)
        self._gate, sinks = Linear(context, spec.gate), Parameter(context, spec.sinks)
        self._softmax = self._softmax._replace(sinks=sinks.values)
        self.parts = (*self.parts, self._gate, sinks)
        self.keep_plain = self.keep_plain or self._gate.encoding != self.encoding

    def _gated(self, attended: Tensor, x: Activations) -> Tensor:
        gates = self._gate(input_for(self._gate, x, self.encoding)).view_as(attended)
        gated: Activations = self._ops.activation.gate_heads(attended.flatten(1), gates, "plain")
        return gated.operand("plain")
