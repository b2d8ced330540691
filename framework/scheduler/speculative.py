"""A scheduler whose decodes may verify draft tokens."""

from msgspec import structs

from framework.planner.plan import CachePlan, SchedulerPlan, SpeculationPlan
from framework.protocol import Stats
from framework.scheduler.draft_length import DraftLength
from framework.scheduler.scheduler import ScheduledBatch, Scheduler
from framework.scheduler.sequence import Sequence
from framework.scheduler.step import StepResult


class SpeculativeScheduler(Scheduler):
    """It schedules as if every draft in flight will be accepted, and takes the rejected ones back
    when results arrive. So a sequence's `scheduled` is an upper bound until then."""

    def __init__(
        self,
        plan: SchedulerPlan,
        cache: CachePlan,
        pool_tokens: int,
        speculation: SpeculationPlan,
        adapter_slots: int = 0,
    ) -> None:
        super().__init__(plan, cache, pool_tokens, adapter_slots=adapter_slots)
        self._longest, self.length = speculation.tokens, DraftLength(speculation)
        self._drafted = self._accepted = 0

    def retire(self, batch: ScheduledBatch, result: StepResult) -> None:
        accepted = rejections = 0
        for index, count in enumerate(batch.step.counts[: batch.step.decodes]):
            if count > 1:
                emitted = len(result.tokens[index])
                batch.sequences[index].scheduled -= count - emitted
                self._drafted += count - 1
                accepted += emitted - 1
                rejections += emitted < count
        if accepted or rejections:
            self._accepted += accepted
            self.length.observe(accepted, rejections)
        super().retire(batch, result)

    def stats(self) -> Stats:
        totals = {"drafted_tokens": self._drafted, "accepted_tokens": self._accepted}
        return structs.replace(super().stats(), **totals)

    def _grant_pages(self) -> bool:
        if self.cache.keys_replies:
            # A state's snapshot must be taken exactly at the boundary, with every draft verified.
            for row, sequence in self._decoding.items():
                boundary = sequence.boundary
                if (
                    sequence.scheduled == boundary <= len(sequence.tokens)
                    and boundary < sequence.max_positions
                ):
                    self._out_of_room[row] = sequence
        return super()._grant_pages()

    def _add_decodes(self, batch: ScheduledBatch) -> list[Sequence]:
        step = batch.step
        batch.sequences = ready = [
            sequence
            for row, sequence in self._decoding.items()
            if row not in self._out_of_room and sequence.scheduled < sequence.boundary
        ]
        step.decodes, step.samples = len(ready), [True] * len(ready)
        step.rows = [sequence.row for sequence in ready]
        step.starts = [sequence.scheduled for sequence in ready]
        willing = [sequence.may_draft for sequence in ready]
        length = self.length.choose(len(ready), sum(willing)) if any(willing) else 0
        for sequence, drafts in zip(ready, willing, strict=True):
            count = 1 + length * (drafts and sequence.scheduled + length < sequence.boundary)
            step.counts.append(count)
            sequence.scheduled += count
        return []

    def _look_ahead(self, batch: ScheduledBatch, at_boundary: list[Sequence]) -> None:
        """Without snapshots, pages are granted a draft's length early. A sequence leaves only
        when it has ended."""
        for sequence in () if self.cache.keys_replies else batch.sequences:
            nears_end = sequence.scheduled + self._longest >= sequence.boundary
            if (
                nears_end
                and sequence.boundary < sequence.max_positions
                and sequence.row in self._decoding
            ):
                self._out_of_room[sequence.row] = sequence
