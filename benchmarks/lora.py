"""The `chat` workload spread over eight rank-16 adapters, against the same model without LoRA.

    python benchmarks/lora.py model.path=<8b> [--backend triton] [override ...]

The adapters are random, and change every attention and MLP projection.
Both servers are up at once, each with a pool of 65,536 tokens, and are measured in turn.
"""

import argparse
import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from serving import PORT, ROOT, run_workload, server, workload_of

sys.path.insert(0, str(ROOT))

from framework.config.compose import compose
from framework.planner.adapters import WEIGHTS_FILE, adaptable
from framework.planner.source import find_source

ADAPTERS, RANK = 8, 16


def write_adapter(overrides: list[str], folder: Path) -> None:
    tensors, rng = {}, np.random.default_rng(0)
    for each in adaptable(find_source(compose(overrides), trust_preset=True).architecture):
        for side, shape in (("A", (RANK, each.inputs)), ("B", (each.outputs, RANK))):
            values = rng.random(shape, np.float32) * 0.02 - 0.01
            tensors[f"base_model.model.{each.name}.lora_{side}.weight"] = values
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))


def throughput(overrides: list[str], port: int, adapters: list[str]) -> float:
    """A short pass first brings the adapters into their slots."""
    for warm_up in (["workload.requests=32", "workload.output_tokens=16"], []):
        workload = workload_of("chat", [*overrides, *warm_up])
        for request, adapter in zip(workload.requests, itertools.cycle(adapters), strict=False):
            request.fields["model"] = adapter
        result = run_workload(workload, port)
    return result["output_tok_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--backend", default="triton")
    args = parser.parse_intermixed_args()
    common = ["model.max_len=2048", "cache.pool_tokens=65536", *args.overrides]
    names = [f"adapter{index}" for index in range(ADAPTERS)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_adapter(args.overrides, folder)  # loaded eight times, each into a slot of its own
        adapted = [f"lora={args.backend}", *(f"lora.adapters.{name}={folder}" for name in names)]
        servers = [
            server(common + extra, folder / f"{at}.log", PORT + at)
            for at, extra in enumerate(([], adapted))
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, servers))
        plain = throughput(args.overrides, PORT, [])
        mixed = throughput(args.overrides, PORT + 1, names)
    print(f"tokens/s: {plain:,.0f} without LoRA, {mixed:,.0f} with adapters ({mixed / plain:.1%})")


if __name__ == "__main__":
    main()
