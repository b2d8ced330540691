"""A rank's connections to the others, once it has joined them."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from framework.parallel.collectives import DistributedGroup, Pipe
from framework.parallel.group import Group
from framework.parallel.hosts import Broadcast, HostGroup
from framework.parallel.stage_ranks import StageRanks
from framework.planner.plan import Plan

# Ranks may wait long for one that downloads. It is the supervisor that notices a stuck rank.
TIMEOUT = timedelta(days=7)


class World:
    def __init__(self, plan: Plan, rank: int, store: dist.Store) -> None:
        parallel = plan.parallel
        tp, pp = parallel.tp, parallel.pp
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=parallel.ranks, timeout=TIMEOUT
        )
        self.rank, self.stage = rank, rank // tp % pp
        assert dist.group.WORLD is not None
        self.everyone = HostGroup(dist.group.WORLD)
        self.replica: HostGroup
        self.group = Group()  # the ranks of this stage
        self.stage_ranks: StageRanks | None = None  # the same ranks, for start-up
        self.orders: dict[int, Broadcast] = {}  # by stage: from the lead to its ranks
        self.results: Broadcast | None = None  # from the last stage's first rank to the lead
        self.inlet: Pipe | None = None
        self.outlet: Pipe | None = None

        # torch wants every rank to ask for every group, in one order.
        backend = "nccl" if plan.device == "cuda" else "gloo"
        for lead in range(0, parallel.ranks, pp * tp):
            stages = [range(lead + stage * tp, lead + (stage + 1) * tp) for stage in range(pp)]
            if ranks := self._connect(range(lead, lead + pp * tp)):
                self.replica = HostGroup(ranks)
            for stage, members in enumerate(stages):
                ranks = self._connect(members, backend)
                if ranks:
                    self.group = DistributedGroup(ranks)
                if parallel.all_reduce != "nccl" and (hosts := self._connect(members)):
                    assert ranks
                    self.stage_ranks = StageRanks(ranks, HostGroup(hosts), store)
                if parallel.mode != "dp_attention" and (ranks := self._connect([lead, *members])):
                    self.orders[stage] = Broadcast(ranks, lead)
            if ranks := self._connect([lead, stages[-1][0]]):
                self.results = Broadcast(ranks, stages[-1][0])
            for sender in range(lead, stages[-1][0]):
                if ranks := self._connect([sender, sender + tp], backend):
                    if rank == sender:
                        self.outlet = Pipe(ranks, depth=pp + 1)
                    else:
                        self.inlet = Pipe(ranks, depth=pp + 1)

    def _connect(self, members: Sequence[int], backend: str = "gloo") -> dist.ProcessGroup | None:
        """A group of these ranks, unless this rank is not in it, or would be alone."""
        distinct = sorted(set(members))
        if len(distinct) == 1:
            return None
        ranks = dist.new_group(distinct, TIMEOUT, backend)
        return ranks if self.rank in distinct else None
