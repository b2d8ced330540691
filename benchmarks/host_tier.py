"""The first token of a prompt that comes back from the host tier, against computing it.

    python benchmarks/host_tier.py model.path=<8b> [override ...]

The working set is three times the device pool, and is sent twice in the same order, one request
at a time. So every prompt of the second round has left the device.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

from serving import PORT, server


def first_token(prompt: list[int]) -> tuple[float, int]:
    """Milliseconds, and the cached tokens."""
    body = json.dumps({"prompt": prompt, "max_tokens": 1}).encode()
    headers, started = {"Content-Type": "application/json"}, time.perf_counter()
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}/v1/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        details = json.load(reply)["usage"]["prompt_tokens_details"]
    return 1e3 * (time.perf_counter() - started), details["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--pool", type=int, default=65536, help="tokens on the device")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens that a hit finds")
    parser.add_argument("--host-gb", type=float, default=30)
    args = parser.parse_intermixed_args()
    rng, count = random.Random(0), 3 * args.pool // args.prompt
    prompts = [rng.choices(range(300, 32000), k=args.prompt + 1) for _ in range(count)]
    sizes = [f"cache.pool_tokens={args.pool}", f"cache.host_gb={args.host_gb}"]
    overrides = ["cache=hierarchical", *sizes, f"model.max_len={2 * args.prompt}", *args.overrides]
    with tempfile.TemporaryDirectory() as folder, server(overrides, Path(folder, "log")) as seconds:
        rounds = [[first_token(prompt) for prompt in prompts] for _ in range(2)]
        rounds.append([first_token(prompts[-1]) for _ in range(5)])
    medians = [statistics.median(time for time, _ in each) for each in rounds]
    for name, each, median in zip(("computed", "host", "device"), rounds, medians, strict=True):
        cached, slowest = sorted({tokens for _, tokens in each}), max(each)[0]
        print(f"{name}: median {median:.1f} ms, slowest {slowest:.1f}, cached tokens {cached}")
    print(f"A host hit is {medians[0] / medians[1]:.2f} times sooner; start {seconds:.1f} s")


if __name__ == "__main__":
    main()
