"""Count the prompt tokens that two replicas compute under each routing policy.

    python benchmarks/routing.py [override ...]

It sends the `prefix` workload to a real server. The counts depend on the router and the cache,
and hardly on the model, so that is a one-layer SmolLM2 with random weights, on the CPU.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from framework.config.compose import compose
from framework.measure.clients import send
from framework.measure.launch import serve
from framework.measure.workloads import Workload

POLICIES = ("round_robin", "shortest_queue", "prefix_aware")
SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 1024,
}
DEFAULTS = [
    "workload=prefix",
    "dp=2",
    "device=cpu",
    "model.weights=random",
    "model.served_name=tiny",
    "model.max_len=4096",
    "cache.pool_tokens=65536",
    *(f"model.config_overrides.{name}={size}" for name, size in SIZES.items()),
]


def main() -> None:
    config = compose([*DEFAULTS, *sys.argv[1:]])
    requests = Workload(config.workload, config.seed, SIZES["vocab_size"]).requests
    for policy in POLICIES:
        with serve(config.origin, {"parallel.routing": policy}) as server:
            timings = send(server.endpoint, "tiny", requests, config.workload.clients, None)
            metrics = server.endpoint.call("/metrics").decode()
        if errors := [timing.error for timing in timings if timing.error]:
            sys.exit(f"{len(errors)} requests failed; the first: {errors[0]}")
        totals = dict(re.findall(r"^partita_(\w+)_total (\S+)", metrics, re.M))
        computed, sent = (float(totals[f"{kind}prompt_tokens"]) for kind in ("computed_", ""))
        print(f"{policy}: computed {computed:,.0f} of {sent:,.0f} prompt tokens", flush=True)


if __name__ == "__main__":
    main()
