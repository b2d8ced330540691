"""What the drafters with weights share."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from framework.architecture import Shard
from framework.architecture.decoder import DRAFT
from framework.arithmetic import round_up
from framework.layers.context import Batch
from framework.layers.draft import DraftNetwork
from framework.layers.storage import matrices, plain_tensors
from framework.planner.plan import Plan
from framework.runner.arrangement import FlatStep
from framework.runner.buffers import Buffers
from framework.runner.cache.metadata import BackendFactory, CacheMetadata, StepCaches
from framework.runner.graphs import Call
from framework.runner.sampling.pending import Pending
from framework.runner.speculation.drafters import Drafter
from framework.runner.transfer import send
from framework.weights.loader import load, open_source
from partita_kernels.attention.interface import Sequences, StepShape
from partita_kernels.sampling.interface import SamplerBackend
from partita_kernels.sampling.reference import Draws


class LearnedDrafter(Drafter):
    """A network with KV of its own, which it makes from the model's states after each step."""

    def __init__(
        self,
        buffers: Buffers,
        plan: Plan,
        layer: DraftNetwork,
        attention: BackendFactory,
        sampler: SamplerBackend,
    ) -> None:
        super().__init__(buffers, plan)
        self.layer, self._plan, self._sampler = layer, plan, sampler
        spec, most, hidden, lasts = layer.spec, plan.max_decodes, buffers.hidden, self._lasts
        self._metadata = CacheMetadata(
            spec.caches(Shard()), buffers.pool, self._tables, buffers.context, plan, attention
        )
        self._features = layer.tap(len(hidden)) if spec.taps else hidden
        decodes = buffers.buckets.decodes
        widest = next(size for size in decodes if size >= self._widest_pass(plan))
        self._shapes = [StepShape(size, False) for size in reversed(decodes) if size <= widest]
        self._planned = lasts.new_zeros(max(map(self._metadata.size, self._shapes)))
        self._inputs = lasts.new_zeros(4 + 8 * round_up(most, 4))
        self._live, self._length, self._rows, self._draws = self._views(self._inputs)
        self._expert_ids = lasts.new_zeros(1, 0)

    def after_sample(self, flat: FlatStep, pending: Pending) -> None:
        super().after_sample(flat, pending)
        self._graphs.run(self._store, flat.shape)

    def calls(self) -> Iterator[Call]:
        yield from super().calls()
        yield from ((self._store, shape) for shape in self._buffers.buckets.shapes())
        yield from ((self._guess, shape) for shape in self._shapes)

    def load_weights(self) -> None:
        device = self._lasts.device
        load([self.layer], open_source(self._plan, self.layer.spec, device), device, quiet=True)

    def weights(self) -> Iterator[Tensor]:
        return (tensor for matrix in matrices(self.layer) for tensor in plain_tensors(matrix))

    @property
    def nbytes(self) -> int:
        return self.layer.nbytes

    def _widest_pass(self, plan: Plan) -> int:
        raise NotImplementedError

    def _guess(self, shape: StepShape) -> None:
        """One pass over what `_send` wrote. It samples with the randomness that the model will use
        at each position, so that similar distributions give the same token."""
        raise NotImplementedError

    def _learn(self, state: Tensor, rows: Tensor, positions: Tensor, batch: Batch) -> None:
        """Write the KV of a step's tokens."""
        raise NotImplementedError

    def _store(self, shape: StepShape) -> None:
        live, rows, positions, _ = self._buffers.inputs.tokens(shape)
        state = self.layer.state_of(self._features[: shape.tokens])
        caches = StepCaches(self._metadata, shape, rows, positions, None).suffixed(DRAFT)
        self._learn(state, rows, positions, Batch(live, caches, self._expert_ids))

    def _send(
        self, shape: StepShape, decodes: Sequences, count: int, offsets: np.ndarray | int = 0
    ) -> None:
        """Write a pass's inputs, for drafts of `count`. `offsets` replace `Draws`' positions."""
        tables, rows, used = self._tables, decodes.rows, len(decodes.rows)
        inputs = torch.zeros(self._inputs.shape, dtype=torch.int32)
        live, length, all_rows, draws = self._views(inputs)
        live[0], length[0] = int(np.count_nonzero(rows != tables.padding_row)), count
        all_rows.fill_(tables.padding_row).numpy()[:used] = rows
        draws.settings.numpy()[:used] = tables.settings[rows]
        counters = draws.counters.numpy()[:used]
        counters[:, :2], counters[:, 2] = tables.seeds[rows], offsets
        send(inputs.numpy(), self._inputs)
        planned = np.zeros(self._metadata.size(shape), np.int32)
        self._metadata.plan(shape, decodes, planned)
        send(planned, self._planned)

    def _views(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Draws]:
        most = (len(inputs) - 4) // 8
        head, rows, settings, counters = inputs.split([4, most, 4 * most, 3 * most])
        draws = Draws(settings.view(torch.float32).view(-1, 4), counters.view(-1, 3))
        return head[:1], head[1:2], rows, draws
