"""A command's part in a deployment that torchrun spreads over nodes."""

import os

import uvloop

from framework.config.schema import Config
from framework.engine.nodes import Relay
from framework.planner.launch import torchrun_launch
from framework.planner.plan import Plan
from framework.planner.planning import make_plan
from framework.processes import die_with_parent


def plan_or_relay(config: Config) -> Plan | None:
    """The plan, on the node that runs the task. The others run ranks for it, and then get None."""
    launch = torchrun_launch()
    if launch.count > 1:
        die_with_parent(os.getppid())  # a killed torchrun leaves its workers behind
    plan = make_plan(config, launch)
    if launch.index == 0:
        return plan

    async def relay() -> None:
        await Relay(plan).run(config.server.drain_seconds)

    uvloop.run(relay())
    return None
