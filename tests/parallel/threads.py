"""Ranks as threads over real gloo groups: no process to start, and a test can patch them all."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from framework.factory.executor import build_executor
from framework.parallel.collectives import DistributedGroup
from framework.parallel.hosts import HostGroup
from tests.support.engine import LocalEngine, plan_for


def _gloo_group(store, rank, size):
    """torch's public way allows one rank a process."""
    ranks, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=5))
    ranks._set_default_backend(kind)
    ranks._register_backend(torch.device("cpu"), kind, backend)
    return ranks


def on_every_rank(work, path, *overrides):
    """`work(engine)` for each of `tp` ranks. Each schedules for itself, and all decide alike."""
    plan, store = plan_for(path, *overrides), dist.HashStore()
    size = plan.parallel.tp

    def run(rank):
        ranks = _gloo_group(store, rank, size)
        group, hosts = DistributedGroup(ranks), HostGroup(ranks)
        world = SimpleNamespace(rank=rank, stage=0, group=group, everyone=hosts, replica=hosts)
        return work(LocalEngine(plan, build_executor(plan, world)[0]))

    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
