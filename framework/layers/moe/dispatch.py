"""Whole experts spread over ranks, and the three ways in which tokens reach them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.arithmetic import cdiv
from framework.layers.context import Context, ExpertParallelism
from framework.layers.moe.expert_map import ExpertMap, local_slots
from framework.layers.moe.experts import Experts
from framework.layers.moe.spec import Moe
from framework.planner.placement import balanced, with_fewest_moves
from framework.planner.plan import Dispatcher
from framework.weights.source import Source
from partita_kernels.operands import Activations
from partita_kernels.routing.reference import NO_EXPERT


class DispatchBuffer:
    """Each token's input and router weights as a row of bytes, so that one collective moves them.

    A quantised input travels in its 8 bits. The chosen slots are appended for each receiver.
    """

    def __init__(self, x: Activations, weights: Tensor, keep_plain: bool) -> None:
        self._x = x if keep_plain or x.codes is None else x._replace(plain=None)
        self._parts = [part for part in (*self._x, weights) if part is not None]
        self.rows = torch.cat([part.view(torch.uint8) for part in self._parts], dim=1)

    @staticmethod
    def addressed(rows: Tensor, slots: Tensor) -> Tensor:
        return torch.cat((rows, slots.view(torch.uint8)), dim=-1)

    def open(self, rows: Tensor) -> tuple[Activations, Tensor, Tensor]:
        """The inputs, slots and weights in `addressed` rows."""
        types = [*(part.dtype for part in self._parts), torch.int32]
        widths = [part[0].nbytes for part in (*self._parts, self._parts[-1])]
        *inputs, weights, slots = (
            piece.clone(memory_format=torch.contiguous_format).view(dtype)
            for piece, dtype in zip(rows.split(widths, dim=1), types, strict=True)
        )
        x = Activations(*(None if form is None else inputs.pop(0) for form in self._x))
        return x, slots, weights


class ParallelExperts:
    def __init__(self, spec: Moe, context: Context, parallelism: ExpertParallelism) -> None:
        group, plan = parallelism.group, parallelism.plan
        self._spec, self._context, self._group = spec, context, group
        self._rank, self._ranks = group.shard.rank, group.shard.size
        self._slots, self._rows_at_once = plan.expert_slots(spec.experts), parallelism.rows_at_once
        self._same_tokens = plan.mode == "expert"  # on every rank
        self._firsts = torch.arange(self._ranks, dtype=torch.int32, device=context.device)
        self._firsts = self._firsts[:, None, None] * self._slots
        self.layer = parallelism.layers[spec.name]
        known = plan.expert_counts
        counts = known[self.layer] if known else [0] * spec.experts
        self.map = ExpertMap(spec.experts, group.shard, self._rows_at_once, context.device)
        self.map.update(balanced(counts, self._ranks, self._slots))
        held = [(spec.expert(index), 0) for index in self.map.placement[self._rank]]
        self.own = Experts(spec, context, held, range(spec.width))

    def place(self, counts: Sequence[int], source: Source) -> None:
        """Every rank must do this between the same two steps."""
        old, wanted = self.map.placement, balanced(counts, self._ranks, self._slots)
        new = [with_fewest_moves(*pair) for pair in zip(old, wanted, strict=True)]
        before, after = old[self._rank], new[self._rank]
        self.own.slots = [(self._spec.expert(index), 0) for index in after]
        self.own.load(source, [slot for slot in range(self._slots) if before[slot] != after[slot]])
        self.map.update(new)

    def precompile(self, tokens: int) -> None:
        """Run this rank's experts as if so many tokens had arrived."""
        like = self._firsts.new_zeros(tokens, self._spec.expert_inputs, dtype=self._context.dtype)
        x = self._context.ops.activation_quant.quantize(like, self.own.gate_up.encoding)
        slots = self._firsts.new_full((tokens, self._spec.routing.top_k), NO_EXPERT)
        self._compute(x._replace(plain=like), slots, torch.zeros_like(slots, dtype=torch.float32))

    def __call__(
        self, x: Activations, ids: Tensor, weights: Tensor, dispatcher: Dispatcher
    ) -> Tensor:
        """A branch's partials. Where all ranks have the same tokens, an all-reduce must follow."""
        if self._same_tokens and dispatcher == "standard":
            return self.own(x, self.map.here(ids), weights, has_gaps=True)
        exchange = {
            "standard": self._gather_and_scatter,
            "all_to_all": self._exchange_what_is_needed,
            "low_latency": self._exchange_at_full_capacity,
        }[dispatcher]
        buffer = DispatchBuffer(x, weights, self.own.backend.reads_plain)
        if not self._same_tokens:
            return exchange(buffer, buffer.rows, self.map.anywhere(ids))[:, None]

        # Each rank sends out an equal part of the tokens, and leaves zeros for the other parts.
        tokens, share = len(ids), cdiv(len(ids), self._ranks)
        own, padding = slice(self._rank * share, (self._rank + 1) * share), (0, 0, 0, share)
        rows = F.pad(buffer.rows[own], padding)[:share]
        ids = F.pad(ids[own], padding, value=NO_EXPERT)[:share]
        out = rows.new_zeros(
            self._ranks * share, self._spec.expert_inputs, dtype=self._context.dtype
        )
        out[own] = exchange(buffer, rows, self.map.anywhere(ids))
        return out[:tokens, None]

    def _gather_and_scatter(self, buffer: DispatchBuffer, rows: Tensor, slots: Tensor) -> Tensor:
        gathered = self._group.all_gather(buffer.addressed(rows, slots))
        x, slots, weights = buffer.open(gathered.flatten(0, 1))
        out = self._compute(x, local_slots(slots, self._rank * self._slots, self._slots), weights)
        return self._group.reduce_scatter(out.unflatten(0, (self._ranks, -1)))

    def _exchange_at_full_capacity(
        self, buffer: DispatchBuffer, rows: Tensor, slots: Tensor
    ) -> Tensor:
        """A token goes to a rank at most once, so a place for every token never overflows."""
        by_rank = local_slots(slots, self._firsts, self._slots)
        sent = buffer.addressed(rows.expand(self._ranks, -1, -1), by_rank)
        out = self._compute(*buffer.open(self._group.all_to_all(sent.flatten(0, 1))))
        return self._group.all_to_all(out).unflatten(0, (self._ranks, -1)).sum(0)

    def _exchange_what_is_needed(
        self, buffer: DispatchBuffer, rows: Tensor, slots: Tensor
    ) -> Tensor:
        """The host reads the sizes, so no graph can hold this."""
        by_rank = local_slots(slots, self._firsts, self._slots)
        needed = (by_rank != NO_EXPERT).any(2)
        sizes = needed.sum(1)
        sent, received = torch.stack((sizes, self._group.all_to_all(sizes))).tolist()
        ranks, tokens = needed.nonzero(as_tuple=True)
        addressed = buffer.addressed(rows[tokens], by_rank[ranks, tokens])
        arrived = self._group.all_to_all(addressed, sent, received)
        out = rows.new_empty(0, self._spec.expert_inputs, dtype=self._context.dtype)
        if len(arrived):
            out = self._compute(*buffer.open(arrived))
        returned = self._group.all_to_all(out, received, sent)
        total = rows.new_zeros(len(rows), self._spec.expert_inputs, dtype=torch.float32)
        # Rank by rank, so that no two additions race and the sum repeats exactly.
        for places, values in zip(tokens.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, places, values.float())
        return total.to(self._context.dtype)

    def _compute(self, x: Activations, slots: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden]: the sum of this rank's experts."""
        sums = []
        for first in range(0, len(slots), self._rows_at_once):
            part = slice(first, first + self._rows_at_once)
            inputs = Activations(*(None if form is None else form[part] for form in x))
            partials = self.own(inputs, slots[part], weights[part], has_gaps=True)
            sums.append(self._context.ops.norm.sum_partials(partials, self._context.dtype))
        return sums[0] if len(sums) == 1 else torch.cat(sums)
