"""Routes that report how tokens fall on the experts, and move the experts to suit."""

import msgspec

from framework.control import PlaceExperts
from framework.frontend.errors import RequestError
from framework.frontend.json_input import convert
from framework.planner.placement import Count, imbalance, why_unusable
from framework.server.connection import Connection
from framework.server.state import State


class RebalanceBody(msgspec.Struct, forbid_unknown_fields=True):
    counts: list[list[Count]] | None = None  # None: the server's own
    # The rest of what /expert_counts returns, so that a saved reply can be posted as it is.
    placement: object = None
    imbalance: object = None


async def counts(state: State, connection: Connection) -> None:
    loads = await state.frontend.count_experts()
    tokens, placement = [load.counts for load in loads], [load.placement for load in loads]
    reply = {"counts": tokens, "placement": placement, "imbalance": imbalance(tokens, placement)}
    await connection.reply(reply)


async def rebalance(state: State, connection: Connection) -> None:
    frontend, tokens = state.frontend, convert(await connection.json(), RebalanceBody).counts
    before = await frontend.count_experts()
    if tokens is None:
        tokens = [load.counts for load in before]
        if not any(map(any, tokens)):
            raise RequestError("counts", "no token has been counted yet; send requests, or counts")
    elif why := why_unusable(tokens, state.plan.checkpoint.architecture()):
        raise RequestError("counts", why)
    await frontend.control(PlaceExperts(tokens))
    after = await frontend.count_experts()
    await connection.reply(
        {
            f"imbalance_{moment}": imbalance(tokens, [load.placement for load in loads])
            for moment, loads in (("before", before), ("after", after))
        }
    )
