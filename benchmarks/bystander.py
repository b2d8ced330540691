"""How long a stream waits while other callers send requests that are costly to read or run.

    python -m benchmarks.bystander [--only logit_bias] [--memory-gb 4] [override ...]

The model is a small random Llama with SmolLM2's tokenizer, so that a step takes milliseconds and
every long gap is the server's doing. The server is killed if it and its ranks pass the cap on
memory. It needs the `dev` extra. The exit status is 1 if a check fails.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from framework.config.server import JSON_ITEMS
from framework.measure.machine import resident_bytes
from tests.support.server import SMOLLM2, Server

VOCABULARY, HIDDEN, CONTEXT = 49152, 128, 8192
LONGEST_GAP = 0.5
READ_SECONDS = 2
SETTINGS = (
    *(f"cache.pool_tokens={4 * CONTEXT}", "scheduler.max_running=32"),
    *("scheduler.max_batch_tokens=128", f"server.limits.read_seconds={READ_SECONDS}"),
)
AMBIGUOUS = "start: x\nx: x x | /[a-z ]/"
HI = {"role": "user", "content": "Hi"}


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def request(path: str, body: dict | bytes, header: bytes = b"") -> bytes:
    data = body if isinstance(body, bytes) else compact(body)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    head += f"content-length: {len(data)}\r\n"
    return head.encode() + header + b"\r\n" + data


def completion(**fields: object) -> bytes:
    return request("/v1/completions", {"prompt": "Hi", "max_tokens": 4} | fields)


def own_schema(number: int) -> bytes:
    fields = {f"f{number}_{i}": {"type": "string", "maxLength": 20 + i} for i in range(15)}
    return completion(json_schema={"type": "object", "properties": fields, "required": [*fields]})


def repeated(path: str, field: str, item: object, count: int) -> list[bytes]:
    items = (compact(item) + b",") * count
    return [request(path, b'{"%b":[%b],"max_tokens":4}' % (field.encode(), items[:-1]))]


def embeddings_ending_in_nan() -> bytes:
    row = b"[" + b",".join([b"0.12345678901234567"] * HIDDEN) + b"]"
    rows = b",".join([row] * (24_000_000 // len(row)))
    return request("/generate", b'{"input_embeds":[' + rows[:-1] + b",NaN]]}")


def long_chat(path: str, field: str, count: int) -> list[bytes]:
    return repeated(path, field, HI, count)


def long_prompt(item: object, count: int) -> list[bytes]:
    return repeated("/v1/completions", "prompt", item, count)


def past_call(arguments: str) -> list[bytes]:
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    return [request("/v1/chat/completions", {"messages": [HI, call, HI]})]


def whole_bias(n: int) -> list[bytes]:
    return [completion(logit_bias=dict.fromkeys(range(VOCABULARY), 1), n=n)]


# Each case's requests, which are sent at once, and the statuses that they may get.
CASES: dict[str, tuple[Callable[[], list[bytes]], set[int]]] = {
    "100 schemas of 15 fields": (lambda: list(map(own_schema, range(100))), {200}),
    "An ambiguous grammar, n=16": (
        lambda: [completion(grammar=AMBIGUOUS, n=16, max_tokens=500, ignore_eos=True)],
        {400},
    ),
    "That grammar in 16 calls": (
        lambda: [completion(grammar=AMBIGUOUS, max_tokens=500, ignore_eos=True)] * 16,
        {400},
    ),
    "logit_bias of 49,152, n=128": (lambda: whole_bias(128), {400}),
    "logit_bias of 49,152, n=5": (lambda: whole_bias(5), {200}),
    "Ten million empty prompts": (lambda: long_prompt([], 10**7), {400}),
    "A prompt of 15 million ids": (lambda: long_prompt(1, 15 * 10**6), {400}),
    "As many ids as a body may hold": (lambda: long_prompt(30000, 5 * JSON_ITEMS - 9), {400}),
    "24 MB of input_embeds, then NaN": (lambda: [embeddings_ending_in_nan()], {400}),
    "600,000 messages, chat": (
        lambda: long_chat("/v1/chat/completions", "messages", 600_000),
        {400},
    ),
    "600,000 messages, Responses": (lambda: long_chat("/v1/responses", "input", 600_000), {400}),
    "600,000 messages, Messages": (lambda: long_chat("/v1/messages", "messages", 600_000), {400}),
    "100,000 messages, chat": (
        lambda: long_chat("/v1/chat/completions", "messages", 100_000),
        {400},
    ),
    "Nine million arrays in a past tool call": (
        lambda: past_call('{"a":[' + "[]," * 9 * 10**6 + "[]]}"),
        {400},
    ),
    "30 MB of text to truncate": (
        lambda: [completion(prompt="tide " * 6 * 10**6, truncate_prompt_tokens=10)],
        {400},
    ),
    "A stream of 240,000 prompt logprobs": (
        lambda: [completion(prompt=[5] * 3000, echo=True, logprobs=20, n=4, stream=True)],
        {200},
    ),
    "32 slow stop patterns, n=16": (
        lambda: [
            completion(
                stop_regex=[f"(?s).{{{2000 + i}}}" for i in range(32)],
                n=16,
                max_tokens=500,
                ignore_eos=True,
            )
        ],
        {400},
    ),
    "A header of 64 MiB": (
        lambda: [request("/v1/completions", {}, b"x-long: " + b"a" * 2**26 + b"\r\n")],
        {431},
    ),
    "100 half-sent requests": (lambda: [completion()[:30], completion()[:-5]] * 50, {408}),
}


def status(port: int, data: bytes) -> int:
    with socket.create_connection(("127.0.0.1", port), timeout=300) as connection:
        connection.sendall(data)
        return int(connection.makefile("rb").read().split(maxsplit=2)[1])


def send_case(name: str, port: int) -> Counter[int]:
    """In a process of its own, so that building a body does not delay the stream's reader."""
    requests = CASES[name][0]()
    with ThreadPoolExecutor(len(requests)) as threads:
        return Counter(threads.map(partial(status, port), requests))


@contextlib.contextmanager
def repeating(work: Callable[[threading.Event], None]) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.is_set():
            work(over)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            over.set()
        running.result()


def measure(
    server: Server, work: Callable[[], Counter[int]], cap: float
) -> tuple[Counter[int], float, int]:
    """The statuses, the stream's largest gap, and the most memory."""
    gaps: list[float] = []
    sizes: list[int] = []

    def stream(over: threading.Event) -> None:
        body = {"prompt": "Hi", "max_tokens": CONTEXT - 8, "ignore_eos": True, "priority": -1}
        pending = server.send("/v1/completions", body | {"stream": True, "return_token_ids": True})
        pending.next_event()
        times = [time.monotonic()]
        while not over.is_set() and not pending.next_event()["choices"][0]["finish_reason"]:
            times.append(time.monotonic())
            gaps.append(times[-1] - times[-2])
        pending.drop()

    def watch(over: threading.Event) -> None:
        sizes.append(resident_bytes(server.process.pid))
        if sizes[-1] > cap:
            server.process.kill()
            raise MemoryError(f"the server took {sizes[-1] / 1e9:.1f} GB")
        over.wait(0.1)

    with repeating(watch), repeating(stream):
        time.sleep(0.3)
        statuses = work()
        time.sleep(0.3)  # freeing a request's memory takes time too
    return statuses, max(gaps), max(sizes)


def write_model(folder: Path) -> None:
    from tests.support.checkpoints import write_checkpoint

    write_checkpoint("llama", folder, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM2, name), folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", default="", help="part of a case's name")
    parser.add_argument("--memory-gb", type=float, default=4)
    args = parser.parse_intermixed_args()
    failures = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(folder)
        server = stack.enter_context(Server(f"model.path={folder}", *SETTINGS, *args.overrides))
        server.ready().complete("Hi", regex="a")  # the first grammar loads the vocabulary
        sender = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        print("| Beside the stream | Statuses | Largest gap, s | Most memory, MB |")
        print("|---|---|---|---|")
        for name in itertools.chain(["Nothing"], (name for name in CASES if args.only in name)):

            def work(name: str = name) -> Counter[int]:
                if name not in CASES:
                    time.sleep(3)
                    return Counter()
                return sender.submit(send_case, name, server.port).result()

            statuses, gap, size = measure(server, work, args.memory_gb * 1e9)
            shown = ", ".join(map(str, sorted(statuses)))
            print(f"| {name} | {shown} | {gap:.2f} | {size / 1e6:.0f} |", flush=True)
            if gap >= LONGEST_GAP or (name in CASES and set(statuses) != CASES[name][1]):
                failures.append(name)
        server.ok("/health_generate", method="GET")
    print(f"The server lives. Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    if failures:
        raise SystemExit(f"A gap of {LONGEST_GAP} s, or a wrong status: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
