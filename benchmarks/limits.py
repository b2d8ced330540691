"""A fresh server at its edges: the first request, the longest prompt, and everything at once.

python benchmarks/limits.py model=deepseek_lite quant=w8a8_int8 model.weights=random
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from serving import PORT, server

OUTPUT = 32


async def run(longest: int, batch: int) -> None:
    rng, connector = random.Random(0), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", connector=connector) as http:

        async def seconds(length: int, output: int = OUTPUT, **fields: object) -> float:
            prompt, started = rng.choices(range(300, 32000), k=length), time.perf_counter()
            body = {"prompt": prompt, "max_tokens": output, "ignore_eos": True} | fields
            async with http.post("/v1/completions", json=body) as reply:
                answer = await reply.json()
            assert reply.status == 200 and answer["usage"]["completion_tokens"] == output, answer
            return time.perf_counter() - started

        (await http.get("/health")).close()  # so that the first request finds a connection
        first, *later = [1e3 * await seconds(128, 8) for _ in range(100)]
        settled = statistics.median(later[-10:])
        spread = f"{min(later[-10:]):.1f} to {max(later[-10:]):.1f}"
        print(f"First request {first:.1f} ms; the last ten, median {settled:.1f} ({spread})")
        print(
            f"A prompt of {longest:,} tokens: first token after {await seconds(longest, 1):.2f} s"
        )
        heavy = {"logprobs": 20, "echo": True, "top_p": 0.9, "repetition_penalty": 1.1}
        crowd = (seconds(length, **heavy) for length in (*[32] * batch, longest))
        slowest = max(await asyncio.gather(*crowd))
        print(f"With {batch} others, and logprobs for every token: all served in {slowest:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--longest", type=int, default=64000)
    parser.add_argument("--batch", type=int, default=256)
    args = parser.parse_intermixed_args()
    overrides = [f"model.max_len={args.longest + OUTPUT}", *args.overrides]
    with tempfile.TemporaryDirectory() as folder, server(overrides, Path(folder, "log")):
        asyncio.run(run(args.longest, args.batch))


if __name__ == "__main__":
    main()
