"""The time to the first token for a 1,024 x 1,024 JPEG, through the real server.

    python -m benchmarks.image_latency [--side 1024] [--runs 9] [override ...]

The model has the shapes of Qwen3.5-27B-FP8 with its tower, and random weights, so nothing is
downloaded. A time runs from sending the request to having its one token.
"""

import argparse
import base64
import io
import json
import random
import statistics
import time

import numpy as np
from PIL import Image

from tests.support.server import Server, wait_for

PLACEHOLDER, QUESTION_TOKENS, START_SECONDS = 248056, 32, 1200
SETTINGS = (
    *("model=qwen3_5_27b", "quant=fp8_block", "model.weights=random", "device=cuda"),
    "model.max_len=8192",
    *("scheduler.max_batch_tokens=2048", "scheduler.max_running=4"),  # few graphs to capture
)


def photo(side: int, seed: int) -> str:
    """Smooth noise, which JPEG packs about as tightly as a detailed photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    Image.fromarray(coarse).resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def ask(server: Server, ids: list[int], image: str | None) -> tuple[float, dict]:
    body = {"input_ids": ids, "image_data": image, "sampling_params": {"max_new_tokens": 1}}
    data, started = json.dumps(body).encode(), time.perf_counter()
    reply = server.ok("/generate", data)
    return time.perf_counter() - started, reply["meta_info"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=9)
    args, rng = parser.parse_intermixed_args(), random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(100), k=count)

    with Server(*SETTINGS, *args.overrides, environment={"HF_HUB_OFFLINE": "1"}) as server:
        wait_for(
            lambda: server.process.poll() is not None or "Ready at" in server.log, START_SECONDS
        )
        server.ready()
        runs = []
        for seed in range(1 + args.runs):
            image, ids = photo(args.side, seed), [*tokens(4), PLACEHOLDER, *tokens(QUESTION_TOKENS)]
            first = ask(server, ids, image)
            runs.append(
                {
                    "a new picture": first,
                    "that picture in another prompt": ask(server, tokens(4) + ids[4:], image),
                    "that prompt again": ask(server, ids, image),
                    "as many tokens of text": ask(server, tokens(first[1]["prompt_tokens"]), None),
                }
            )
    print(f"The server's first picture: {1e3 * runs[0]['a new picture'][0]:.1f} ms")
    for case, (_, meta) in runs[-1].items():
        times = [1e3 * run[case][0] for run in runs[1:]]
        print(
            f"{case}: median {statistics.median(times):.1f} ms, {min(times):.1f} to "
            f"{max(times):.1f} ({meta['prompt_tokens']} tokens, {meta['cached_tokens']} cached)"
        )


if __name__ == "__main__":
    main()
