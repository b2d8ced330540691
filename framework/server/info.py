"""Routes that only report: probes, metrics, and facts about the model and the server."""

from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from framework.frontend.errors import Unavailable
from framework.frontend.request import Job, Params
from framework.server.connection import Connection
from framework.server.openai.common import check_model
from framework.server.sglang.generate import WEIGHT_VERSION
from framework.server.state import State

_FIRST_IN_QUEUE = -(2**31)


async def live(state: State, connection: Connection) -> None:
    await connection.reply_text()


async def health(state: State, connection: Connection) -> None:
    state.accepting()
    await connection.reply_text()


async def health_generate(state: State, connection: Connection) -> None:
    frontend = state.accepting()
    if frontend.paused:
        raise Unavailable("generation is paused")
    job = Job(prompt=[0], params=Params(max_tokens=1, priority=_FIRST_IN_QUEUE))
    call = await frontend.submit([job], connection.request_id)
    try:
        await call.collect()
    finally:
        frontend.release(call)
    await connection.reply_text()


async def metrics(state: State, connection: Connection) -> None:
    await connection.reply_bytes(state.frontend.metrics.exposition(), CONTENT_TYPE_LATEST.encode())


async def models(state: State, connection: Connection) -> None:
    await connection.reply({"object": "list", "data": [_model_card(state)]})


async def model(state: State, connection: Connection) -> None:
    check_model(connection.scope["path_params"]["name"], state.frontend.model)
    await connection.reply(_model_card(state))


async def model_info(state: State, connection: Connection) -> None:
    checkpoint = state.plan.checkpoint
    await connection.reply(
        {
            "model_path": checkpoint.path,
            "tokenizer_path": checkpoint.path if state.frontend.model.tokenizer else None,
            "is_generation": True,
            "weight_version": WEIGHT_VERSION,
            "model_type": checkpoint.config.get("model_type"),
            "architectures": checkpoint.config.get("architectures"),
        }
    )


async def server_info(state: State, connection: Connection) -> None:
    """Built from the plan, which holds no keys. The flat names are SGLang's."""
    plan, frontend = state.plan, state.frontend
    await connection.reply(
        {
            "model_path": plan.checkpoint.path,
            "served_model_name": plan.served_name,
            "tp_size": plan.tp,
            "pp_size": plan.parallel.pp,
            "dp_size": frontend.ready.replicas,
            "context_length": frontend.ready.max_len,
            "max_total_num_tokens": frontend.ready.pool_tokens,
            "max_running_requests": plan.scheduler.max_running,
            "paused": frontend.paused,
            "stats": msgspec.structs.asdict(frontend.metrics.stats),
            "limits": frontend.limits,
            "plan": plan,
        }
    )


def _model_card(state: State) -> dict[str, Any]:
    return {
        "id": state.plan.served_name,
        "object": "model",
        "created": state.started,
        "owned_by": "partita",
        "max_model_len": state.frontend.ready.max_len,
    }
