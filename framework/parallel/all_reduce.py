"""Our all-reduce has to prove itself at each start: it is checked and timed against NCCL."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from framework.errors import PartitaError
from framework.parallel.collectives import DistributedGroup
from framework.parallel.stage_ranks import SetupFailed, StageRanks
from framework.planner.plan import Plan
from partita_kernels.all_reduce.fused import SLOTS, FusedAllReduce, inbox_shape
from partita_kernels.check import TOLERANCES, row_error
from partita_kernels.launch import load_kernels, precompiling
from partita_kernels.norm.fused import add_norm, sum_partials
from partita_kernels.operands import Activations

logger = logging.getLogger(__name__)

SIZES = (1, 4, 16, 32, 64, 96)  # the steps that are tried, in tokens, besides the largest
CHECKS = SLOTS.value + 1  # so that a slot is used again
CALLS, REPLAYS = 10, 2
TRIAL_WAIT_SECONDS = 10.0
# The watchdog says more about a stuck rank, so it should fire first.
AFTER_WATCHDOG_SECONDS = 120.0
EPS = 1e-6


class Timing(NamedTuple):
    """Microseconds for a block boundary, on the slowest rank."""

    tokens: int
    triton: float
    nccl: float


def prove_all_reduce(stage: StageRanks, plan: Plan, device: torch.device) -> FusedAllReduce | None:
    """Ours, for the steps that it should take, or None. Every rank gets the same answer."""
    leads = stage.devices.rank() == 0
    width, dtype = plan.checkpoint.architecture().hidden, getattr(torch, plan.dtype)
    try:
        trial = Trial(stage, plan.scheduler.max_batch_tokens, width, dtype, device)
        trial.check()
        timings = trial.time(in_graphs=plan.cuda_graphs)
    except SetupFailed as error:
        if leads:
            logger.warning("All-reduce: nccl for every step, since %s", error)
        return None
    wins = takewhile(lambda t: t.triton < t.nccl or plan.parallel.all_reduce == "triton", timings)
    most = max((timing.tokens for timing in wins), default=0)
    if leads:
        logger.info(
            "All-reduce: %s. Microseconds by tokens, triton against nccl: %s",
            f"triton up to {most} tokens, then nccl" if most else "nccl for every step",
            "; ".join("{}: {:.1f}, {:.1f}".format(*timing) for timing in timings),
        )
    seconds = plan.scheduler.watchdog_seconds + AFTER_WATCHDOG_SECONDS
    return replace(trial.fused, most_tokens=most, seconds=seconds, fatal=True) if most else None


class Trial:
    """All ranks make the same calls. Each method raises `SetupFailed` on all of them or on none.

    NCCL is never called inside an attempt: a rank that failed would leave the others in it.
    """

    def __init__(
        self,
        stage: StageRanks,
        tokens: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._stage, self._nccl = stage, DistributedGroup(stage.devices)
        rank, ranks = self._nccl.shard.rank, self._nccl.shard.size
        _, _, most, _ = inbox_shape(ranks, tokens, width)
        most = min(stage.share_numbers(most))  # the GPUs may differ
        self._sizes = [size for size in SIZES if size < most] + [most]
        inboxes = stage.symmetric_memory(inbox_shape(ranks, most, width), dtype, device)
        self._weight = torch.ones(width, dtype=dtype, device=device)
        self._random = torch.Generator(device).manual_seed(rank)

        def prepare() -> None:
            self.fused = FusedAllReduce.over(inboxes, rank, TRIAL_WAIT_SECONDS)
            with precompiling() as kernels:
                for size in self._sizes:
                    self._by_triton(*self._inputs(size))
            load_kernels(kernels)
            torch.cuda.synchronize()

        stage.attempt("compile the kernel", prepare)

    def check(self) -> None:
        cases = [self._inputs(size) for size in self._sizes for _ in range(CHECKS)]
        residuals = [residual.clone() for _, residual in cases]
        wanted = [self._by_nccl(x, sums) for (x, _), sums in zip(cases, residuals, strict=True)]

        def compare() -> None:
            found = [self._by_triton(*case) for case in cases]
            self._refuse_timeouts()
            for (_, ours), theirs, *normed in zip(cases, residuals, found, wanted, strict=True):
                error = row_error(*(each.operand("plain") for each in normed))
                if not torch.equal(ours, theirs) or error > TOLERANCES[ours.dtype]:
                    raise PartitaError(f"its result for {len(ours)} tokens is not NCCL's")

        self._stage.attempt("finish NCCL's sums", torch.cuda.synchronize)
        self._stage.attempt("pass the check", compare)

    def time(self, in_graphs: bool) -> list[Timing]:
        def measure(boundary: Callable[[Tensor, Tensor], Activations]) -> list[float]:
            calls = (partial(boundary, *self._inputs(size)) for size in self._sizes)
            return [microseconds(call, in_graphs) for call in calls]

        def measure_ours() -> list[float]:
            times = measure(self._by_triton)
            self._refuse_timeouts()
            return times

        ours = self._stage.attempt("time the kernel", measure_ours)
        slowest = [
            [max(self._stage.share_numbers(round(1e3 * time))) / 1e3 for time in times]
            for times in (ours, measure(self._by_nccl))
        ]
        return list(map(Timing, self._sizes, *slowest))

    def _inputs(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Partials and a residual of small whole numbers, whose sum is exact in any order."""
        like, width = self._weight, len(self._weight)
        partials, residual = like.new_empty(tokens, 2, width), like.new_empty(tokens, width)
        for values in (partials, residual):
            values.random_(-7, 8, generator=self._random)
        return partials, residual

    def _by_triton(self, partials: Tensor, residual: Tensor) -> Activations:
        return self.fused.add_norm(partials, residual, self._weight, EPS)

    def _by_nccl(self, partials: Tensor, residual: Tensor) -> Activations:
        summed = self._nccl.all_reduce(sum_partials(partials, residual.dtype))
        return add_norm(summed[:, None], residual, self._weight, EPS)

    def _refuse_timeouts(self) -> None:
        if self.fused.timed_out():
            raise PartitaError(f"a peer's rows did not arrive within {self.fused.seconds:g} s")


def microseconds(call: Callable[[], object], in_graph: bool, calls: int = CALLS) -> float:
    """For one of several calls in a row. The current stream must not be the default one."""

    def repeat() -> None:
        for _ in range(calls):
            call()

    run, graph = repeat, torch.cuda.CUDAGraph()
    if in_graph:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            repeat()
        finally:
            graph.capture_end()
        run = graph.replay
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for end in ends:  # the first run only brings the ranks into step
        run()
        end.record()
    ends[-1].synchronize()
    return 1e3 * min(map(torch.cuda.Event.elapsed_time, ends, ends[1:])) / calls
