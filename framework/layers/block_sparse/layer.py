from torch import Tensor

from framework.layers.attention.layer import AttentionLayer
from framework.layers.base import input_for
from framework.layers.block_sparse.spec import BlockSparseAttention
from framework.layers.cache_scales import rescaled
from framework.layers.context import Batch, Context, PagedView
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer
from partita_kernels.block_sparse.reference import Budget
from partita_kernels.operands import Activations


class BlockSparseLayer(AttentionLayer):
    _spec: BlockSparseAttention

    def __init__(self, spec: BlockSparseAttention, context: Context) -> None:
        super().__init__(spec, context)
        self._kernels = context.ops.module("block_sparse")
        self._budget = Budget(spec.block, spec.top_blocks, spec.local_blocks)
        self._index = Linear(context, *spec.index_projections)
        self._index_norms = [NormLayer(norm, context) for norm in spec.index_norms]
        self.parts = (*self.parts, self._index, *self._index_norms)
        self.keep_plain = self.keep_plain or self._index.encoding != self.encoding

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        queries, cache = self._store(self._project(x, batch), batch)
        index_queries, index = self._store_index(x, batch)
        chosen = self._kernels.choose(index_queries, *index.planes, index.lookup, self._budget)
        attended = self._kernels.attend(
            queries,
            *cache.planes,
            chosen,
            cache.lookup,
            block=self._spec.block,
            scale=self._softmax.scale,
        )
        return self._output.partials(rescaled(Activations(attended), self._scales), batch.segments)

    def store(self, x: Activations, batch: Batch) -> None:
        super().store(x, batch)
        self._store_index(x, batch)

    def _store_index(self, x: Activations, batch: Batch) -> tuple[Tensor, PagedView]:
        """The indexer is normed and rotated as attention is, and has values of no width."""
        spec, cache = self._spec, batch.caches.paged(self._spec.index_name, self._rope)
        (keys,) = cache.planes
        queries = self._ops.rope.rope_and_store(
            self._index(input_for(self._index, x, self.encoding)),
            cache.angles,
            cache.slots,
            keys,
            keys[..., :0],
            norms=tuple(norm.weight for norm in self._index_norms),
            eps=spec.index_norm_eps,
            interleaved=spec.rope.interleaved,
            norm_offset=spec.qk_norm_offset,
        )
        return queries, cache
