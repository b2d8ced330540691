from itertools import accumulate

import torch
from torch import Tensor

from framework.errors import CheckpointError
from framework.layers.base import Layer, Parameter
from framework.layers.context import Batch, Caches, Context
from framework.layers.linear import Linear
from framework.layers.ngram_table.spec import NgramEmbedding
from framework.layers.norm import NormLayer
from framework.quant.scaled import Fp8
from framework.weights.source import Source
from partita_kernels.ngram_table.reference import Hashes, Table
from partita_kernels.operands import Activations
from partita_kernels.recurrent.interface import Work

RANDOM_MULTIPLIER = 2**40  # with random weights, hashes should still spread over the table


class HashParameters:
    def __init__(self, spec: NgramEmbedding, context: Context) -> None:
        self._vectors = spec.hashes
        self._implied = [list(spec.sizes), [0, *accumulate(spec.sizes[:-1])]]
        lists = ([1] * spec.order, *self._implied)
        self.values = Hashes(*(torch.tensor(each, device=context.device) for each in lists))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.values)

    def load(self, source: Source) -> None:
        for vector, implied in zip(self._vectors, (None, *self._implied), strict=True):
            if not source.has(vector.name):
                continue
            stored = source.vector(vector.name, vector.size)
            random = stored.is_floating_point()
            if implied is None:
                self.values.multipliers.copy_(stored * RANDOM_MULTIPLIER if random else stored)
            elif not random and stored.tolist() != implied:
                raise CheckpointError(f"{vector.name} is not what config.json implies: {implied}")


class NgramLayer(Layer):
    """Drafts leave the convolution's history alone, as they do in a `RecurrentLayer`."""

    def __init__(self, spec: NgramEmbedding, context: Context) -> None:
        self._spec, self._context, self._kernels = spec, context, context.ops.module("ngram_table")
        shards = spec.table
        rounded = context.quantization.rounds(shards[0])
        table = Linear(context, *shards, format=Fp8() if rounded else None)
        self._table = Table(
            table.weight.values, table.weight.scales, spec.shard_rows, table.rows[0]
        )
        self._hashes = HashParameters(spec, context)
        self._keys_and_value = Linear(context, *spec.projections)
        self._norms = [NormLayer(norm, context) for norm in spec.norms]
        convolution = Parameter(context, spec.convolution)
        self._taps = convolution.values
        self._set_aside = self._taps.new_zeros(
            context.draft_rows, spec.channels, dtype=context.dtype
        )
        self.parts = (table, self._hashes, self._keys_and_value, convolution, *self._norms)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        spec, context = self._spec, self._context
        own = self._kernels.look_up(
            batch.caches.token_history(),
            self._hashes.values,
            self._table,
            eos=spec.eos,
            dtype=context.dtype,
        )
        gated, normed = self._kernels.gate(
            x.operand("plain").unflatten(1, (spec.streams, -1)),
            self._keys_and_value(Activations(context.group.all_reduce(own))),
            tuple(norm.weight for norm in self._norms),
            spec.norm_eps,
        )
        if rows := min(len(normed), len(self._set_aside)):  # decodes come first
            self._set_aside[:rows] = normed[:rows]
        work = batch.caches.state(spec.name).work
        return self._convolve(normed, batch.caches, work).add_(gated)[:, None]

    def accept(self, drafted: Tensor, caches: Caches) -> None:
        self._convolve(self._set_aside, caches, Work(drafted))

    def _convolve(self, x: Tensor, caches: Caches, work: Work) -> Tensor:
        history = caches.state(self._spec.name).states
        out: Tensor = self._context.ops.recurrent.convolve(x, self._taps, None, history, work)
        return out
