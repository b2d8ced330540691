import torch
import torch.nn.functional as F
from torch import Tensor

from framework.layers.base import Composite, Layer, Parameter
from framework.layers.compressed_attention.entries import choose_entries, store_inputs
from framework.layers.context import Batch, Context, RopeTable
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer
from framework.layers.pooled_attention.spec import PooledAttention, PooledIndexer
from partita_kernels.compressed_attention import reference
from partita_kernels.compressed_attention.reference import Lines
from partita_kernels.operands import Activations


class PooledIndexerLayer(Composite):
    def __init__(self, spec: PooledIndexer, no_rope: RopeTable, context: Context) -> None:
        self._spec, self._no_rope, self._indexer = spec, no_rope, context.ops.module("indexer")
        self._kernels = context.ops.module("compressed_attention")
        self._query, self._keys = Linear(context, spec.query), Linear(context, spec.key, spec.gate)
        self._head_weights = Linear(context, spec.head_weights)
        self._bias = Parameter(context, spec.gate_bias)
        self._norm = [Parameter(context, vector) for vector in spec.key_norm]
        self.parts = (self._query, self._keys, self._head_weights, self._bias, *self._norm)

    def __call__(self, x: Activations, low_rank: Activations, batch: Batch) -> Tensor:
        spec, rope, lines = self._spec, self._no_rope, self._keys(x)
        keys, (gain, bias) = lines[:, : spec.head_dim], (part.values for part in self._norm)
        keys.copy_(F.layer_norm(keys.float(), gain.shape, gain, bias, spec.norm_eps))
        waiting, done = (batch.caches.paged(name, rope) for name in (spec.inputs, spec.name))
        inputs, pooled = store_inputs(self._kernels, lines, waiting, done, spec.group)
        self._kernels.compress(inputs, pooled, self._bias.values, None, rope.frequencies, 0.0)
        queries = self._query(low_rank).unflatten(1, (spec.heads, -1))
        weights = self._head_weights.partials(x, precise=True)
        return choose_entries(self._indexer, queries, weights, done.angles, pooled, spec.top_k)


class PooledAttentionLayer(Layer):
    def __init__(self, spec: PooledAttention, context: Context) -> None:
        assert spec.query_down and spec.query_norm
        self._spec, self._no_rope = spec, context.rope(spec.rope)
        self._kernels = context.ops.module("compressed_attention")
        self._attention = reference if context.attends_in_pytorch else self._kernels
        self._down = Linear(context, spec.query_down, spec.latent_down)
        self._query, self._output = Linear(context, spec.query), Linear(context, spec.output)
        self._query_norm = NormLayer(spec.query_norm, context)
        self._latent_norm = NormLayer(spec.latent_norm, context)
        self._indexer = PooledIndexerLayer(spec.indexer, self._no_rope, context)
        latent_up, dims = Linear(context, spec.latent_up), (spec.plain_dim, spec.value_dim)
        by_head = latent_up.weight.values.unflatten(0, (-1, sum(dims)))
        self._to_keys, self._to_values = by_head.split(dims, dim=1)
        self.parts = (
            *(self._down, self._query, self._output, latent_up),
            *(self._query_norm, self._latent_norm, self._indexer),
        )
        self.feeds(self._down)
        self.keep_plain = True

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        spec, cache = self._spec, batch.caches.paged(self._spec.name, self._no_rope)
        low_rank, latent = self._down(x).split([len(rows) for rows in self._down.rows], dim=1)
        stored = (latent, cache.angles, cache.slots, cache.planes[0])
        self._kernels.norm_rope_and_store(*stored, norm=self._latent_norm.weight, eps=spec.norm_eps)
        normed = self._query_norm(low_rank[:, None], encoding=self._query.encoding, keep_plain=True)
        queries = self._query(normed).unflatten(1, (-1, spec.plain_dim))
        mixed = self._attention.attend_groups(
            torch.einsum("thp,hpl->thl", queries, self._to_keys).contiguous(),
            Lines(cache.planes[0], cache.lookup),
            self._indexer(Activations(x.plain), Activations(normed.plain), batch),
            group=spec.indexer.group,
            scale=spec.scale,
        )
        values = torch.einsum("thl,hvl->thv", mixed, self._to_values).contiguous()
        return self._output.partials(Activations(values.flatten(1)))
