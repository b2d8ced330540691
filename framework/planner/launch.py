"""Several nodes: reading torchrun's environment, and comparing the nodes' plans."""

import os

import msgspec

from framework.config.tree import is_under, leaves
from framework.errors import ConfigError
from framework.planner.plan import Launch, Plan

# A plan's fields in the order in which they are compared, so that a cause is named before its
# effects, with their config keys. Fields that are not listed follow, under their own names.
KEYS = {
    "parallel.tp": "tp",
    "parallel.pp": "pp",
    "parallel.dp": "dp",
    "checkpoint.path": "model.path",
    "checkpoint.revision": "model.revision",
    "checkpoint.random_weights": "model.weights",
    "checkpoint.config": "model.config_overrides or config.json",
    "device": "device",
    "dtype": "dtype",
    "quantization": "quant",
    "parallel.mode": "parallel",
    "parallel.decode_dispatcher": "parallel.dispatcher",
    "parallel.prefill_dispatcher": "parallel.dispatcher",
    "attention": "attention",
    "moe": "moe",
    "sampler": "sampler",
    "cache.reuse_prefixes": "cache",
    "cache.fp8": "cache.dtype",
    "served_name": "model.served_name",
    "max_len": "model.max_len",
    "scheduler": "scheduler",
}
OWN_TO_A_NODE = ("cache_dir", "launch", "reasons", "notes", "memory_fraction")
LONGEST_SHOWN = 80


def torchrun_launch() -> Launch:
    """Only the command line asks: a program that embeds us may be under torchrun for itself."""
    environment = os.environ
    if "TORCHELASTIC_RUN_ID" not in environment or environment["WORLD_SIZE"] == "1":
        return Launch()
    return Launch(
        index=int(environment["RANK"]),
        count=int(environment["WORLD_SIZE"]),
        local_index=int(environment["LOCAL_RANK"]),
        local_count=int(environment["LOCAL_WORLD_SIZE"]),
        store_host=environment["MASTER_ADDR"],
        store_port=int(environment["MASTER_PORT"]),
        store_exists=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=int(environment.get("TORCHELASTIC_RESTART_COUNT", 0)),
    )


def check_launch(launch: Launch, ranks: int) -> None:
    if ranks % launch.count:
        raise ConfigError(
            f"dp * pp * tp is {ranks}, which torchrun's {launch.count} processes cannot share "
            f"equally; use a multiple of {launch.count}, such as tp={launch.count}"
        )


def check_same(first: Plan, other: Plan) -> None:
    ours, theirs = (dict(leaves(msgspec.to_builtins(plan))) for plan in (first, other))
    paths = [path for path in ours | theirs if not path.startswith(OWN_TO_A_NODE)]
    differing = [path for path in paths if ours.get(path) != theirs.get(path)]
    if not differing:
        return
    listed = ((path, field) for field in KEYS for path in differing if is_under(path, [field]))
    path, field = next(listed, (differing[0], differing[0]))
    key = KEYS.get(field, field)
    if key == field and not path.endswith(".name"):
        key = path
    elif path.startswith("checkpoint.config."):
        key += f" ({path.removeprefix('checkpoint.config.')})"
    one, two = (str(values.get(path))[:LONGEST_SHOWN] for values in (ours, theirs))
    raise ConfigError(
        f"the nodes disagree on {key}: it is {one} in torchrun's process 0, and {two} in process "
        f"{other.launch.index}; give every node the same value"
    )
