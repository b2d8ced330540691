"""How a rank finds the others, and makes sure that all nodes have the same plan."""

import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

from framework.engine.sockets import Assignment
from framework.errors import PartitaError
from framework.parallel.world import World
from framework.planner.launch import check_same
from framework.planner.plan import Plan
from framework.protocol import Invitation

logger = logging.getLogger(__name__)

JOIN_MINUTES = 15


def join(assignment: Assignment, on_invitation: Callable[[Invitation], None]) -> World:
    plan, rank = assignment.plan, assignment.rank
    _take_device(assignment)
    try:
        store = _open_store(assignment)
        if plan.launch.count > 1:
            _compare_plans(plan, store)
            if assignment.invitation:
                store.set("invitation", msgspec.json.encode(assignment.invitation).decode())
            elif plan.launch.index and rank == assignment.neighbours.start:
                on_invitation(msgspec.json.decode(store.get("invitation"), type=Invitation))
    except dist.DistError as error:
        raise PartitaError(
            f"rank {rank} could not meet the others within {JOIN_MINUTES} minutes; see the other "
            f"nodes' logs ({str(error).splitlines()[0]})"
        ) from None
    return World(plan, rank, store)


def _take_device(assignment: Assignment) -> None:
    """NCCL and gloo read these variables when they connect."""
    plan = assignment.plan
    if plan.launch.count == 1 or assignment.store_host.startswith(("127.", "localhost")):
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    if plan.parallel.share_device:  # NCCL refuses two ranks on a GPU unless they seem far apart
        os.environ["NCCL_HOSTID"] = f"partita-rank-{assignment.rank}"
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    share = len(assignment.neighbours)
    if plan.device == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // share))
    elif torch.cuda.is_available():
        on_node = plan.launch.local_index * share + assignment.rank % share
        torch.cuda.set_device(on_node % torch.cuda.device_count())


def _open_store(assignment: Assignment) -> dist.Store:
    launch = assignment.plan.launch
    store = dist.TCPStore(
        assignment.store_host,
        assignment.store_port,
        is_master=assignment.rank == 0 and not launch.store_exists,
        timeout=timedelta(minutes=JOIN_MINUTES),
        wait_for_workers=False,
        master_listen_fd=assignment.store_descriptor,
    )
    return dist.PrefixStore(f"partita/{launch.attempt}", store)


def _compare_plans(plan: Plan, store: dist.Store) -> None:
    """Before anything that depends on the number of ranks, on which the nodes may disagree."""
    store.set(f"plan/{plan.launch.index}", msgspec.json.encode(plan).decode())
    texts = [store.get(f"plan/{index}") for index in range(plan.launch.count)]
    first, *others = (msgspec.json.decode(text, type=Plan) for text in texts)
    for other in others:
        check_same(first, other)
