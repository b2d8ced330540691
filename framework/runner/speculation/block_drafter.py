"""Drafting a whole block in one pass."""

import numpy as np
import torch
from torch import Tensor

from framework.architecture.decoder import DRAFT
from framework.layers.block_draft import BlockDraftLayers
from framework.layers.context import Batch
from framework.planner.plan import Plan
from framework.runner.arrangement import arrange
from framework.runner.cache.metadata import StepCaches
from framework.runner.speculation.learned_drafter import LearnedDrafter
from framework.scheduler.step import Step
from partita_kernels.attention.interface import StepShape
from partita_kernels.sampling.reference import Draws


class BlockDrafter(LearnedDrafter):
    """Its KV at position t is made from the model's state at t.

    A block is a request's last token, then a mask token for each token to draft. Its KV goes to
    the positions that the step is about to verify, where that step's states then replace it.
    """

    layer: BlockDraftLayers

    def _widest_pass(self, plan: Plan) -> int:
        return plan.max_decodes

    def _propose(self, step: Step, rows: np.ndarray, starts: np.ndarray, count: int) -> None:
        counts = [count + 1] * len(rows)
        blocks = Step(rows=rows.tolist(), starts=starts.tolist(), counts=counts, decodes=len(rows))
        sequences, order = arrange(blocks, self._tables)
        shape = self._buffers.buckets.pad(StepShape(len(order), False))
        to_their_ends = sequences._replace(starts=starts[order] + count)
        self._send(shape, to_their_ends, count, sequences.starts - starts[order])
        self._graphs.run(self._guess, shape)

    def _learn(self, state: Tensor, rows: Tensor, positions: Tensor, batch: Batch) -> None:
        self.layer.store(state, batch)

    def _guess(self, shape: StepShape) -> None:
        tables, size = self._tables, shape.tokens
        rows, (seeds, offsets) = self._rows[:size], self._draws.counters[:size].split(2, dim=1)
        is_real, is_mask = rows != tables.padding_row, offsets[:, 0] > 0
        firsts = self._lasts[rows] * is_real
        positions, known = firsts + offsets[:, 0], tables.tokens[rows, firsts]
        causal, whole = (
            StepCaches(self._metadata, shape, rows, positions, self._planned).suffixed(DRAFT)
            for _ in range(2)
        )
        whole.seen_up_to = firsts + self._length * is_real
        ids = known.clamp_min(0).masked_fill_(is_mask, self.layer.spec.mask_token)
        batches = (Batch(self._live, caches, self._expert_ids) for caches in (causal, whole))
        logits = self.layer(ids, self._buffers.hidden, *batches)
        draws = Draws(self._draws.settings[:size], torch.cat((seeds, positions[:, None]), dim=1))
        guessed = self._sampler.draw(logits, draws, None).clamp_min_(0)
        tables.tokens[rows, positions] = guessed.where(is_mask, known)
