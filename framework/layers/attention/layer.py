from torch import Tensor

from framework.layers.attention.spec import Attention
from framework.layers.base import Layer, Parameter
from framework.layers.cache_scales import rescaled, softmax_scale
from framework.layers.context import Batch, Context, PagedView
from framework.layers.linear import Linear
from framework.layers.norm import NormLayer, WeightlessNorm
from partita_kernels.attention.interface import SoftmaxParams
from partita_kernels.operands import Activations, Encoding


class AttentionLayer(Layer):
    def __init__(self, spec: Attention, context: Context) -> None:
        self._spec, self._ops, self._rope = spec, context.ops, context.rope(spec.rope)
        self._qkv, self._output = Linear(context, *spec.qkv), Linear(context, spec.output)
        norms = [NormLayer(norm, context) for norm in spec.qk_norms]
        if spec.qk_norm_eps is not None and not spec.qk_norm_weights:
            norms = [WeightlessNorm(spec.head_dim, spec.qk_norm_eps, context)]
        self._norm_weights = (norms[0].weight, norms[-1].weight) if norms else None
        sinks = [Parameter(context, spec.sink_logits)] if spec.sink_logits else []
        self._scales = context.cache_scales.get(spec.name)
        scale = softmax_scale(spec.scale, self._scales)
        self._softmax = SoftmaxParams(
            scale, spec.window, spec.soft_cap, spec.chunked, sinks[0].values if sinks else None
        )
        self.parts = (self._qkv, self._output, *norms, *sinks)
        self.feeds(self._qkv)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        projected = self._project(x, batch)
        queries, cache = self._store(projected, batch)
        if scale := self._spec.query_scale:
            queries.mul_(batch.caches.query_gains(scale))
        wanted: Encoding = "plain" if self._output.keep_plain else self._output.encoding
        gates = self._gates(x, projected, queries.shape[1], batch)
        attended = cache.attention.attend(
            queries, *self._planes(cache), self._softmax, wanted if gates is None else "plain"
        )
        attended = rescaled(attended, self._scales)
        if gates is not None:
            attended = self._ops.activation.gate_heads(attended.operand("plain"), gates, wanted)
        return self._output.partials(attended, batch.segments)

    def store(self, x: Activations, batch: Batch) -> None:
        """Only write the tokens' keys and values."""
        self._store(self._project(x, batch), batch)

    def _project(self, x: Activations, batch: Batch) -> Tensor:
        return self._qkv(x, batch.segments)

    def _gates(self, x: Activations, projected: Tensor, heads: int, batch: Batch) -> Tensor | None:
        """[tokens, heads, dim], before their sigmoid."""
        if not self._spec.gated:
            return None
        return projected.unflatten(1, (-1, self._spec.head_dim))[:, 1 : 2 * heads : 2]

    def _planes(self, cache: PagedView) -> tuple[Tensor, Tensor]:
        if self._spec.value_dim:
            (lines,), dim = cache.planes, self._spec.head_dim
            return lines[..., :dim], lines[..., dim:]
        keys, values = cache.planes
        return keys, values

    def _store(self, projected: Tensor, batch: Batch) -> tuple[Tensor, PagedView]:
        """Returns the queries, and the cache."""
        spec = self._spec
        cache = batch.caches.paged(spec.name, self._rope)
        keys, values = self._planes(cache)
        if spec.kv_source:
            keys, values = keys[:, :0], values[:, :0]
        queries = self._ops.rope.rope_and_store(
            projected,
            cache.angles,
            cache.slots,
            keys,
            values,
            norms=self._norm_weights,
            eps=spec.qk_norm_eps or 0.0,
            interleaved=spec.rope.interleaved,
            norm_offset=spec.qk_norm_offset,
            gated=spec.gated,
            keys_as_values=spec.keys_as_values,
            value_norm=spec.value_norm,
            scales=self._scales,
        )
        return queries, cache
