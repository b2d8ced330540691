"""Everything at once against one server with a small KV pool, and then ten times its capacity.

    python -m benchmarks.soak [--seconds 1200] [--family deepseek_v3] [device=cuda] [override ...]

The model is a small random one in float32, so that steps are many. With `--tower qwen3_5` in place
of a family, it takes images. A second server has an encoder on the CPU, for the routes that score.
It needs the `dev` extra. The exit status is 1 if a check fails.
"""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import load_file, save_file

from framework.measure.machine import gpu_bytes_held, gpu_bytes_in_use, resident_bytes
from tests.support.checkpoints import FAMILIES, HYBRIDS, write_checkpoint
from tests.support.encoders import write_encoder
from tests.support.engine import random_prompts
from tests.support.server import Server
from tests.support.vision import PLACEHOLDER, VISION, data_url, picture, turn, write_vision_model

RUNNING, QUEUED, CLIENTS = 8, 24, 14
SETTINGS = (
    *("dtype=float32", "cache.page_size=16", "model.max_len=640"),
    *("cache=hierarchical", "cache.host_gb=0.004", "cache.write_policy=write_back"),
    *("speculative=ngram", "speculative.adaptive=false", "lora.slots=2"),
    *(f"scheduler.max_running={RUNNING}", f"scheduler.max_queued={QUEUED}"),
    *("scheduler.max_batch_tokens=128", "scheduler.max_wait_seconds=1"),
)
# So that the store fills and evicts, but not what a client is still using.
STORE_BYTES, IMAGE_STORE_BYTES = 100_000, 1_000_000
POOL_TOKENS, HYBRID_POOL_TOKENS = 640, 1280  # recurrent states and their snapshots take pages too
WINDOW_POOL_TOKENS = 448  # windows give pages back, so more would never force a preemption
ADAPTERS = ("a", "b", "c")
MODELS = (None, *ADAPTERS)
STEMS = random_prompts(*[100] * 12)
PROBES = [{"input_ids": ids} for ids in random_prompts(3, 40, 200, seed=1)]  # fields of /generate
PICTURES = [data_url(picture(*size, seed)) for seed, size in enumerate([(90, 50), (33, 70)] * 3)]
IMAGE_PROBES = [
    {"input_ids": [*STEMS[0][:20], *[PLACEHOLDER, 5] * len(urls)], "image_data": urls}
    for urls in (PICTURES[:1], PICTURES[2:3], PICTURES[:2])
]
IMAGE_SETTINGS = ("cache.image_tokens=160",)  # so that the tower's results are evicted
DOCUMENTS = ["The tide turns. " * count for count in range(1, 7)]
MOST_GROWTH = 1.05  # of memory, from the second quarter of the run to its end


def write_inputs(root: Path, family: str, tower: str | None) -> None:
    """Two sets of weights, the adapters, and the encoder."""
    write_encoder("bert", root / "encoder", labels=1)
    write = write_vision_model if tower else write_checkpoint
    weights = load_file(write(tower or family, root / "first") / "model.safetensors")
    other = {name: tensor.flip(0) for name, tensor in weights.items()}
    save_file(other, shutil.copytree(root / "first", root / "second") / "model.safetensors")
    endings = ("self_attn.o_proj.weight", "mixer.o_proj.weight")
    adapted = min(name for name in weights if name.endswith(endings))
    outputs, inputs = weights[adapted].shape
    for name in ADAPTERS:
        (root / name).mkdir()
        (root / name / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 1}))
        module = f"base_model.model.{adapted.removesuffix('.weight')}"
        shapes = {"A": (4, inputs), "B": (outputs, 4)}
        factors = {f"{module}.lora_{side}.weight": torch.randn(s) for side, s in shapes.items()}
        save_file(factors, root / name / "adapter_model.safetensors")


def assert_three_digits(text: str) -> None:
    assert len(text) == 3 and text.isdigit(), text


class Soak:
    def __init__(
        self, http: aiohttp.ClientSession, root: Path, encoder: Server, images: bool
    ) -> None:
        self.http, self.root, self.rng = http, root, random.Random(0)
        self.encoder, self.images = encoder, images
        self.probes = PROBES + IMAGE_PROBES * images
        self.scores: dict[str, float] = {}
        self.counts: Counter[str] = Counter()
        self.answers: dict[tuple, list[int]] = {}
        self.requests = 0

    async def post(self, path: str, body: dict | None = None, allowed: tuple = (200,)) -> str:
        async with self.http.post(path, json=body or {}) as reply:
            text = await reply.text()
            assert reply.status in allowed, f"{path} answered {reply.status}: {text}"
            return text

    def request(self, **sampling: object) -> dict:
        rng = self.rng
        prompt = rng.choice(STEMS)[: rng.choice([1, 20, 100])] * rng.choice([1, 1, 4])
        usual = {"max_new_tokens": rng.choice([1, 10, 150]), "temperature": rng.choice([0, 1])}
        self.requests += 1
        return {
            "rid": f"soak-{self.requests}-",
            "input_ids": prompt + rng.choices(range(2, 300), k=rng.randint(0, 9)),
            "sampling_params": usual | sampling,
            "lora_path": rng.choice(MODELS),
            "return_logprob": rng.random() < 0.2,
            "stream": True,
        }

    async def stream(
        self, body: dict, interruption: Callable[[], Awaitable] | None = None
    ) -> dict | None:
        """The last event, which must be the only one with an ending; None after leaving early."""
        async with self.http.post("/generate", json=body) as reply:
            assert reply.status == 200, await reply.text()
            if interruption and await interruption():
                reply.close()
                return None
            *events, done = (await reply.read()).strip().split(b"\n\n")
        events = [json.loads(event.removeprefix(b"data: ")) for event in events]
        endings = [event for event in events if event["meta_info"]["finish_reason"]]
        assert done == b"data: [DONE]" and endings == events[-1:], events[-2:]
        return events[-1]

    async def plain(self) -> None:
        await self.stream(self.request(top_p=0.9, repetition_penalty=1.1))

    async def grammar(self) -> None:
        last = await self.stream(self.request(regex="[0-9]{3}", max_new_tokens=9))
        assert_three_digits(last["text"])

    async def abort(self) -> None:
        body = self.request(max_new_tokens=200, ignore_eos=True)

        async def soon() -> None:
            await asyncio.sleep(self.rng.random() / 20)
            await self.post("/abort_request", {"rid": body["rid"]})

        await self.stream(body, soon)

    async def leave_soon(self) -> bool:
        """An interruption for `stream`."""
        await asyncio.sleep(self.rng.random() / 20)
        return True

    async def disconnect(self) -> None:
        await self.stream(self.request(max_new_tokens=200, ignore_eos=True), self.leave_soon)

    async def stall(self) -> None:
        body = self.request(max_new_tokens=100, ignore_eos=True) | {"return_logprob": True}
        last = await self.stream(body | {"top_logprobs_num": 20}, lambda: asyncio.sleep(2))
        assert last["meta_info"]["completion_tokens"] == 100

    async def probe(self) -> None:
        key, last = await self.ask(self.rng.randrange(len(self.probes)), self.rng.choice(MODELS))
        assert last["output_ids"] == self.answers[key], key
        self.counts["probe from the cache"] += last["meta_info"]["cached_tokens"] > 0

    async def ask(self, index: int, adapter: str | None) -> tuple[tuple, dict]:
        body = self.request(temperature=0, max_new_tokens=20) | {"lora_path": adapter}
        last = await self.stream(body | self.probes[index])
        return (index, adapter, last["meta_info"]["weight_version"].partition(" ")[0]), last

    async def learn_answers(self) -> None:
        """Each probe alone and from an empty cache, under both sets of weights."""
        for _ in range(2):
            await self.update()
            for index, adapter in itertools.product(range(len(self.probes)), MODELS):
                key, last = await self.ask(index, adapter)
                assert not last["meta_info"]["cached_tokens"]
                self.answers[key] = last["output_ids"]
                if "image_data" in self.probes[index]:  # they begin alike
                    await self.flush()
        for document in DOCUMENTS:
            (each,) = (await self.score("/v1/score", text_1="When?", text_2=document))["data"]
            self.scores[document] = each["score"]

    async def flush(self) -> None:
        await self.post("/flush_cache?timeout=60")

    async def score(self, path: str, **body: object) -> dict:
        reply = await asyncio.to_thread(self.encoder.post, path, body)
        assert reply.status == 200, reply.body
        return reply.json

    async def rerank(self) -> None:
        documents = self.rng.choices(DOCUMENTS, k=self.rng.choice([1, 5, 40]))
        asked = {"query": "When?", "documents": documents}
        self.encoder.send("/v1/rerank", asked).drop()  # a client that leaves
        ranked = (await self.score("/v1/rerank", **asked))["results"]
        scored = (await self.score("/v1/score", text_1="When?", text_2=documents))["data"]
        assert len(ranked) == len(scored) == len(documents)
        for each in (*ranked, *scored):
            found = each.get("score", each.get("relevance_score"))
            assert abs(found - self.scores[documents[each["index"]]]) < 1e-4, each
        assert len((await self.score("/classify", input=documents))["data"]) == len(documents)

    async def pictures(self) -> None:
        """A new one each time, so that nothing may keep them all."""
        image = picture(self.rng.randint(8, 200), 40, self.rng.getrandbits(32))
        body = self.agent_request() | {"messages": [turn("See ", image)], "max_tokens": 9}
        reply = json.loads(await self.post("/v1/chat/completions", body))
        assert_three_digits(reply["choices"][0]["message"]["content"])
        await self.post("/v1/chat/completions", {"messages": [turn(b"no picture")]}, (400,))
        await self.stream(self.request() | self.rng.choice(IMAGE_PROBES), self.leave_soon)

    def agent_request(self) -> dict:
        """The fields that chat, Responses and Messages share."""
        model, priority = self.rng.choice(["default", *ADAPTERS]), self.rng.choice([0, 0, 5])
        return {"model": model, "priority": priority, "regex": "[0-9]{3}"}

    def turn(self) -> dict:
        return {"role": "user", "content": "The tide turns. " * self.rng.choice([1, 10])}

    def turn_with(self, part: Callable[[str], dict]) -> dict:
        """For a model with a tower, half of them hold an image, which `part` makes of a URL."""
        if not self.images or self.rng.random() < 0.5:
            return self.turn()
        return {"role": "user", "content": [part(self.rng.choice(PICTURES))]}

    async def named_events(self, path: str, body: dict) -> list[dict]:
        frames = (await self.post(path, body | {"stream": True})).strip().split("\n\n")
        return [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]

    async def chat(self) -> None:
        body = self.agent_request() | {"messages": [self.turn()], "max_tokens": 9}
        reply = json.loads(await self.post("/v1/chat/completions", body))
        assert_three_digits(reply["choices"][0]["message"]["content"])

    async def responses(self) -> None:
        asked = self.turn_with(lambda url: {"type": "input_image", "image_url": url})
        body = self.agent_request() | {"input": [asked], "max_output_tokens": 9}
        *_, last = await self.named_events("/v1/responses", body)
        assert last["type"] == "response.completed", last
        first = last["response"]
        assert_three_digits(first["output"][0]["content"][0]["text"])
        body |= {"previous_response_id": first["id"]}
        second = json.loads(await self.post("/v1/responses", body))
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"], second
        async with self.http.get(f"/v1/responses/{second['id']}") as reply:
            assert await reply.json() == second
        async with self.http.delete(f"/v1/responses/{second['id']}") as reply:
            assert reply.status == 200

    async def messages(self) -> None:
        asked = self.turn_with(lambda url: {"type": "image", "source": {"type": "url", "url": url}})
        body = self.agent_request() | {"messages": [asked], "max_tokens": 9}
        *events, ending, stop = await self.named_events("/v1/messages", body)
        assert (ending["delta"]["stop_reason"], stop["type"]) == ("end_turn", "message_stop")
        assert_three_digits("".join(each["delta"]["text"] for each in events if "delta" in each))
        counted = json.loads(await self.post("/v1/messages/count_tokens", body))["input_tokens"]
        usage = ending["usage"]
        assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"], usage

    async def reports(self) -> None:
        for path in ("/metrics", "/version", "/openapi.json"):
            async with self.http.get(path) as reply:
                assert reply.status == 200 and await reply.read(), path

    def kinds(self) -> list[Callable[[], Awaitable[None]]]:
        """What a client picks from. Each sends its requests, and checks the replies."""
        return [
            *(self.plain, self.plain, self.probe, self.probe, self.probe, self.grammar),
            *(self.chat, self.responses, self.messages, self.reports, self.rerank),
            *[self.pictures] * self.images,
            *(self.abort, self.disconnect, self.stall),
        ]

    async def client(self, until: float) -> None:
        while time.monotonic() < until:
            kind = self.rng.choice(self.kinds())
            await kind()
            self.counts[kind.__name__] += 1

    async def update(self) -> None:
        name = ("first", "second")[self.counts["update"] % 2]
        version = f"{name} {self.counts['update']}"
        body = {"model_path": str(self.root / name), "weight_version": version}
        await self.post("/update_weights_from_disk", body)
        self.counts["update"] += 1

    async def operator(self, until: float, pause: float) -> None:
        while time.monotonic() < until:
            await asyncio.sleep(pause)
            await self.post("/flush_cache", allowed=(200, 400))  # refused while requests run
            await self.post("/pause_generation", {"mode": "retract"})
            await self.post("/continue_generation")
            await self.update()

    async def overload(self) -> str:
        async def one(prompt: list[int]) -> tuple[int, float]:
            body = {"prompt": prompt, "max_tokens": 60, "ignore_eos": True}
            started = time.monotonic()
            async with self.http.post("/v1/completions", json=body) as reply:
                answer = await reply.json()
            if reply.status == 200:
                assert answer["usage"]["completion_tokens"] == 60
            else:
                assert reply.status == 503 and "Retry-After" in reply.headers, answer
            return reply.status, time.monotonic() - started

        crowd = asyncio.gather(*map(one, random_prompts(*[30] * 10 * (RUNNING + QUEUED))))
        while not crowd.done():
            async with self.http.get("/health") as reply:
                assert reply.status == 200
            await asyncio.sleep(0.02)
        refusals = [seconds for status, seconds in await crowd if status == 503]
        served = len(crowd.result()) - len(refusals)
        assert refusals and served >= QUEUED
        times = f"median {statistics.median(refusals):.2f} s, slowest {max(refusals):.2f} s"
        return f"{served} served, {len(refusals)} refused ({times})"


def memory_bytes(server: Server, on_gpu: bool) -> dict[str, int]:
    sizes = {"Host": resident_bytes(server.process.pid)}
    if on_gpu and (own := gpu_bytes_held(server.process.pid)):
        sizes["GPU"] = own
    elif on_gpu:
        sizes["The whole GPU's"] = gpu_bytes_in_use()
    return sizes


async def run(
    server: Server, encoder: Server, root: Path, seconds: float, on_gpu: bool, images: bool
) -> None:
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
    url = f"http://127.0.0.1:{server.port}"
    async with aiohttp.ClientSession(url, connector=connector, timeout=patience) as http:
        soak, memory = Soak(http, root, encoder, images), defaultdict(list)
        await soak.learn_answers()
        until = time.monotonic() + seconds

        async def watch() -> None:
            for _ in range(4):
                await asyncio.sleep(seconds / 4)
                for place, size in memory_bytes(server, on_gpu).items():
                    memory[place].append(size)
                memory["The encoder's host"].append(resident_bytes(encoder.process.pid))

        clients = [soak.client(until) for _ in range(CLIENTS)]
        await asyncio.gather(*clients, soak.operator(until, min(10, seconds / 4)), watch())
        server.wait_until_idle()
        print(
            "Done:", ", ".join(f"{count:,} {kind}" for kind, count in sorted(soak.counts.items()))
        )
        for place, sizes in memory.items():
            print(f"{place} memory by quarter, MB:", *(f"{size / 1e6:.0f}" for size in sizes))
        print("Overload:", await soak.overload())
    server.wait_until_idle()
    server.ok("/flush_cache")
    metrics = server.metrics()
    used = ("steps", "preemptions", "host_loaded_tokens", "accepted_tokens")
    print("Engine:", ", ".join(f"{metrics[f'{name}_total']:,.0f} {name}" for name in used))
    assert all(metrics[f"{name}_total"] for name in used), "a feature was never reached"
    assert metrics["kv_pages_held"] == metrics["kv_pages_cached"] == 0
    assert not metrics.get("requests_finished_total:error") and "Traceback" not in server.log
    encoder.wait_until_idle()
    assert "Traceback" not in encoder.log, encoder.log[-3000:]
    for place, sizes in memory.items():
        assert sizes[-1] <= MOST_GROWTH * sizes[1], f"{place} memory grows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--family", choices=FAMILIES, default="deepseek_v3")
    parser.add_argument("--tower", choices=VISION)
    args = parser.parse_intermixed_args()
    on_gpu = "device=cuda" in args.overrides
    backend = "lora=triton" if on_gpu else "lora=torch"
    with tempfile.TemporaryDirectory() as name:
        write_inputs(root := Path(name), args.family, args.tower)
        adapters = [f"lora.adapters.{adapter}={root / adapter}" for adapter in ADAPTERS]
        decoder = VISION[args.tower][1] if args.tower else args.family
        pool = HYBRID_POOL_TOKENS if decoder in HYBRIDS else POOL_TOKENS
        pool = WINDOW_POOL_TOKENS if args.tower == "gemma4" else pool
        model = (f"model.path={root / 'first'}", f"cache.pool_tokens={pool}")
        model += IMAGE_SETTINGS if args.tower else ()
        store = f"server.response_store_bytes={IMAGE_STORE_BYTES if args.tower else STORE_BYTES}"
        overrides = (*model, *SETTINGS, store, backend, *adapters, *args.overrides)
        scoring = (f"model.path={root / 'encoder'}", "scheduler.max_batch_tokens=512")
        with Server(*overrides) as server, Server(*scoring) as encoder:
            try:
                servers = server.ready(), encoder.ready()
                asyncio.run(run(*servers, root, args.seconds, on_gpu, bool(args.tower)))
            except BaseException:
                print(server.log[-3000:], file=sys.stderr)
                raise
    print("Every check held.")


if __name__ == "__main__":
    main()
