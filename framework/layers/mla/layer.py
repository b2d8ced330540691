from typing import NamedTuple

from torch import Tensor

from framework.layers.base import Layer
from framework.layers.cache_scales import rescaled, softmax_scale
from framework.layers.context import Batch, Context, PagedView
from framework.layers.linear import Linear
from framework.layers.mla.spec import LatentAttention
from framework.layers.norm import NormLayer
from partita_kernels.attention.interface import SoftmaxParams
from partita_kernels.operands import Activations


class Latents(NamedTuple):
    """What attention needs once a step's latents are in the cache."""

    plain: Tensor  # the two parts of the queries
    rotated: Tensor
    entries: Tensor
    cache: PagedView
    compressed: Activations | None  # the normed low-rank queries


class LatentAttentionLayer(Layer):
    _keeps_plain_queries = False  # the compressed ones, beside their quantised form

    def __init__(self, spec: LatentAttention, context: Context) -> None:
        self._spec, self._ops, self._rope = spec, context.ops, context.rope(spec.rope)
        self._down = Linear(context, spec.query_down or spec.query, spec.latent_down)
        self._query_up = spec.query_norm and (
            NormLayer(spec.query_norm, context),
            Linear(context, spec.query),
        )
        self._latent_norm = NormLayer(spec.latent_norm, context)
        latent_up, self._output = Linear(context, spec.latent_up), Linear(context, spec.output)
        self._up = latent_up.weight.values.unflatten(0, (-1, spec.plain_dim + spec.value_dim))
        self._scales = context.cache_scales.get(spec.name)
        self._softmax = SoftmaxParams(softmax_scale(spec.scale, self._scales))
        self.parts = (
            self._down,
            self._latent_norm,
            latent_up,
            self._output,
            *(self._query_up or ()),
        )
        self.feeds(self._down)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        plain, rotated, entries, cache, _ = self.store(x, batch)
        if scale := self._spec.query_scale:
            for part in (plain, rotated):
                part.mul_(batch.caches.query_gains(scale))
        attended = cache.attention.attend_latent(
            plain, rotated, entries, cache.planes[0], self._up, self._softmax
        )
        return self._partials(attended, batch)

    def _partials(self, attended: Tensor, batch: Batch) -> Tensor:
        heads = rescaled(Activations(attended.flatten(1)), self._scales)
        return self._output.partials(heads, batch.segments)

    def store(self, x: Activations, batch: Batch) -> Latents:
        spec, sizes = self._spec, [len(rows) for rows in self._down.rows]
        queries, latent = self._down(x, batch.segments).split(sizes, dim=1)
        normed = None
        if self._query_up:
            norm, up = self._query_up
            keep_plain = up.keep_plain or self._keeps_plain_queries
            normed = norm(queries[:, None], encoding=up.encoding, keep_plain=keep_plain)
            queries = up(normed, batch.segments)
        cache = batch.caches.paged(spec.name, self._rope)
        queries = queries.unflatten(1, (-1, spec.plain_dim + spec.rope_dim))
        rotated, entries = self._ops.rope.latent_rope_and_store(
            queries[..., spec.plain_dim :],
            latent,
            cache.angles,
            cache.slots,
            cache.planes[0],
            norm=self._latent_norm.weight,
            eps=spec.norm_eps,
            interleaved=spec.rope.interleaved,
            scale=self._scales.keys if self._scales else None,
        )
        return Latents(queries[..., : spec.plain_dim], rotated, entries, cache, normed)
