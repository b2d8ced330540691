from dataclasses import replace

import torch
from torch import Tensor

from framework.layers.base import Composite, Layer, Parameter, input_for
from framework.layers.compressed_attention.entries import choose_entries, store_inputs
from framework.layers.compressed_attention.spec import (
    CompressedAttention,
    Compressor,
    EntryIndexer,
)
from framework.layers.context import Batch, Context
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer
from framework.spec.rope import Rope
from framework.spec.tensors import Shard
from partita_kernels.compressed_attention import reference
from partita_kernels.compressed_attention.reference import Lines
from partita_kernels.operands import Activations


class CompressorLayer(Composite):
    def __init__(self, spec: Compressor, rope: Rope, context: Context) -> None:
        self._spec, self._rope = spec, context.rope(rope)
        self._kernels = context.ops.module("compressed_attention")
        self._linear, self._bias = Linear(context, *spec.projections), Parameter(context, spec.bias)
        self._norm = NormLayer(spec.norm, context)
        self.parts = (self._linear, self._bias, self._norm)

    def __call__(self, x: Tensor, batch: Batch) -> Lines:
        """The entries, with those that this step completes."""
        spec = self._spec
        waiting, done = (batch.caches.paged(name, self._rope) for name in (spec.inputs, spec.name))
        projected = self._linear(Activations(x))
        inputs, entries = store_inputs(self._kernels, projected, waiting, done, spec.ratio)
        weights = (self._bias.values, self._norm.weight, self._rope.frequencies)
        self._kernels.compress(inputs, entries, *weights, spec.norm_eps)
        return entries


class EntryIndexerLayer(Composite):
    def __init__(self, spec: EntryIndexer, rope: Rope, context: Context) -> None:
        self._spec, self._indexer = spec, context.ops.module("indexer")
        self._kernels = context.ops.module("compressed_attention")
        # DSA's kernels rotate leading channels, so we rotate first, and give them angles of zero.
        self._no_rope = context.rope(replace(rope, frequencies=(0.0,)))
        self.query = Linear(context, spec.query)
        self._head_weights = Linear(context, spec.head_weights)
        self._compressor = CompressorLayer(spec.compressor, rope, context)
        self.parts = (self.query, self._head_weights, self._compressor)

    def __call__(self, x: Tensor, low_rank: Activations, angles: Tensor, batch: Batch) -> Tensor:
        spec, keys = self._spec, self._compressor(x, batch)
        queries = self.query(low_rank).unflatten(1, (spec.heads, -1))
        rotated = self._kernels.rotate_heads(queries, angles).view_as(queries)
        weights = self._head_weights.partials(Activations(x), precise=True)
        no_rope = batch.caches.paged(spec.compressor.name, self._no_rope).angles
        return choose_entries(self._indexer, rotated, weights, no_rope, keys, spec.top_k)


class CompressedAttentionLayer(Layer):
    def __init__(self, spec: CompressedAttention, context: Context) -> None:
        self._spec, self._rope = spec, context.rope(spec.rope)
        self._kernels = context.ops.module("compressed_attention")
        self._attention = reference if context.attends_in_pytorch else self._kernels
        self._down, self._query = Linear(context, *spec.down), Linear(context, spec.query)
        self._query_norm, self._key_norm = (NormLayer(norm, context) for norm in spec.norms)
        self._sinks, self._output = Parameter(context, spec.sinks), Linear(context, spec.output)
        # A matrix for each group, so that every format can hold it.
        self._groups = [
            Linear(context, spec.group_outputs, shard=Shard(group, spec.groups))
            for group in context.group.shard.span(spec.groups, spec.groups)
        ]
        compressor, indexer = spec.compressor, spec.indexer
        self._compressor = CompressorLayer(compressor, spec.rope, context) if compressor else None
        self._indexer = EntryIndexerLayer(indexer, spec.rope, context) if indexer else None
        self.parts = (
            *(self._down, self._query, self._query_norm, self._key_norm, self._sinks),
            *(*self._groups, self._output),
            *([self._compressor] if self._compressor else []),
            *([self._indexer] if self._indexer else []),
        )
        self.feeds(self._down)
        self.keep_plain = self._compressor is not None

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        spec, kernels = self._spec, self._kernels
        cache = batch.caches.paged(spec.name, self._rope)
        low_rank, key = self._down(x).split((spec.query_rank, spec.head_dim), dim=1)
        stored = (key, cache.angles, cache.slots, cache.planes[0])
        kernels.norm_rope_and_store(*stored, norm=self._key_norm.weight, eps=spec.norm_eps)
        normed = self._query_norm(
            low_rank[:, None], encoding=self._query.encoding, keep_plain=self._indexer is not None
        )
        queries = self._query(normed).unflatten(1, (-1, spec.head_dim))
        attended = self._attention.attend(
            kernels.rotate_heads(queries, cache.angles, eps=spec.norm_eps).view_as(queries),
            Lines(cache.planes[0], cache.lookup),
            self._compressor(x.operand("plain"), batch) if self._compressor else None,
            self._choose(x, normed, cache.angles, batch),
            self._sinks.values,
            window=spec.window,
            scale=spec.head_dim**-0.5,
        )
        # The values were rotated as keys, and undoing that leaves only their relative positions.
        groups = kernels.rotate_heads(attended, cache.angles, back=True, groups=len(self._groups))
        parts = [linear(Activations(groups[:, at])) for at, linear in enumerate(self._groups)]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return self._output.partials(Activations(joined))

    def _choose(
        self, x: Activations, low_rank: Activations, angles: Tensor, batch: Batch
    ) -> Tensor | None:
        if not self._indexer:
            return None
        low_rank = input_for(self._indexer.query, low_rank, self._query.encoding)
        return self._indexer(x.operand("plain"), low_rank, angles, batch)
