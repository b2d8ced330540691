import torch
from torch import Tensor

from framework.layers.attention.layer import AttentionLayer
from framework.layers.compressed_attention.entries import choose_entries, store_inputs
from framework.layers.context import Batch, Context
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer
from framework.layers.qsa.spec import QwenSparseAttention
from partita_kernels.block_sparse import reference
from partita_kernels.operands import Activations


class QwenSparseLayer(AttentionLayer):
    _spec: QwenSparseAttention

    def __init__(self, spec: QwenSparseAttention, context: Context) -> None:
        super().__init__(spec, context)
        ops = context.ops
        self._indexer, self._pooling = ops.module("indexer"), ops.module("compressed_attention")
        self._attention = reference if context.attends_in_pytorch else ops.module("block_sparse")
        self._index = Linear(context, spec.index_projection)
        self._query_norm, self._key_norm = (NormLayer(norm, context) for norm in spec.index_norms)
        self.parts = (*self.parts, self._index, self._query_norm, self._key_norm)
        self.keep_plain = True

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        spec, projected = self._spec, self._project(x, batch)
        queries, cache = self._store(projected, batch)
        chosen = self._choose(Activations(x.plain), batch)
        attended = self._attention.attend_groups(
            queries, *cache.planes, chosen, cache.lookup, group=spec.group, scale=spec.scale
        )
        gates = self._gates(x, projected, queries.shape[1], batch)
        gated = self._ops.activation.gate_heads(attended, gates, self._output.encoding)
        return self._output.partials(gated)

    def _choose(self, x: Activations, batch: Batch) -> Tensor:
        spec, rope, dim = self._spec, self._rope, self._spec.index_dim
        queries, keys = self._index(x).split((spec.index_heads * dim, dim), dim=1)
        waiting, done = (batch.caches.paged(n, rope) for n in (spec.index_inputs, spec.index_name))
        inputs, pooled = store_inputs(self._pooling, keys, waiting, done, spec.group)
        norm = self._key_norm
        self._pooling.average(
            inputs, pooled, norm.weight, rope.frequencies, rope.gain, norm.spec.eps
        )
        normed = self._query_norm(queries.contiguous().view(-1, 1, dim)).operand("plain")
        weights = keys.new_ones((len(keys), 1, spec.index_heads), dtype=torch.float32)
        asked = normed.view(len(keys), -1, dim), weights, done.angles
        return choose_entries(self._indexer, *asked, pooled, spec.top_groups, interleaved=False)
