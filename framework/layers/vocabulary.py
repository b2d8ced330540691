"""A matrix with a row for each token, split over ranks: an embedding, a head, or both."""

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.architecture import Projection
from framework.arithmetic import cdiv
from framework.layers.context import Context
from framework.layers.linear import Linear
from partita_kernels.operands import Activations

QUANTIZED_ROWS = 256  # at a time: for many more, a packed matrix would be decoded whole


class VocabularyTable(Linear):
    def __init__(self, context: Context, projection: Projection) -> None:
        super().__init__(context, projection)
        self._group, self._size = context.group, projection.outputs

    def look_up(
        self, ids: Tensor, supplied: Tensor, gain: float = 1.0, supplied_gain: float = 1.0
    ) -> Tensor:
        table, first_id = self.weight.values, self.rows[0].start
        return self._group.all_reduce(
            self._ops.embedding.embed(ids, table, first_id, supplied, gain, supplied_gain)
        )

    def logits(self, hidden: Tensor, divided: bool = False) -> Tensor:
        """float32 [tokens, vocabulary] on every rank; if `divided`, each gets an equal run of the
        tokens instead."""
        scores, ranks = self._scores(hidden), self._group.shard.size
        if ranks == 1:
            return scores.contiguous()
        share = cdiv(self._size, ranks)
        if ragged := share - scores.shape[1]:
            scores = F.pad(scores, (0, ragged))
        if divided:
            gathered = self._group.all_to_all(scores).unflatten(0, (ranks, -1))
        else:
            gathered = self._group.all_gather(scores)
        return gathered.transpose(0, 1).flatten(1)[:, : self._size].contiguous()

    def precompile(self) -> None:
        """A quantised head's kernels depend on the number of tokens."""
        if self.weight.scales is not None:
            shape = (QUANTIZED_ROWS, len(self._columns))
            hidden = self.weight.values.new_zeros(shape, dtype=self.weight.dtype)
            for power in range(QUANTIZED_ROWS.bit_length()):
                self._scores(hidden[: 1 << power])

    def _scores(self, hidden: Tensor) -> Tensor:
        if self.weight.scales is None:
            return self._ops.gemm.logits(hidden, self.weight.values)
        if len(hidden) > QUANTIZED_ROWS:
            return torch.cat([self._scores(rows) for rows in hidden.split(QUANTIZED_ROWS)])
        partials = self.partials(Activations(hidden), precise=True)
        return partials[:, 0] if partials.shape[1] == 1 else partials.sum(1)
