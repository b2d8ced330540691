"""How many tokens a second the server process can deliver, on one core.

    python benchmarks/server_throughput.py [--streams 256] [--offered 100000] [--chat]

The real server runs with a real tokenizer. In place of the ranks, a process echoes each prompt
back, one token a sequence a step, at the offered rate. Clients run in a closed loop with a new
connection a request, so admission is part of the cost. Linux only.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.config.compose import compose
from framework.engine.sockets import RankEnd
from framework.engine.supervisor import Supervisor
from framework.planner.planning import make_plan
from framework.processes import die_with_parent
from framework.protocol import Abort, Output, Progress, Ready, Stats, Submit
from framework.tasks.serve import serve

STEP_SECONDS = "ECHO_STEP_SECONDS"  # the variable that paces the stand-in
WARM_UP_SECONDS = 2


def echo_rank(parent: int, folder: str) -> None:
    die_with_parent(parent)
    os.sched_setaffinity(0, os.sched_getaffinity(psutil.Process(parent).ppid()))
    channel, period = RankEnd(folder), float(os.environ[STEP_SECONDS])
    plan = channel.receive_assignment().plan
    channel.send(Ready(pool_tokens=2**20, max_len=plan.max_len, weight_bytes=0))
    running: dict[int, list[int]] = {}  # the tokens still to send, last first
    due = time.monotonic()
    while True:
        outputs = []
        for command in channel.receive(0):
            if isinstance(command, Submit):
                repeats = command.max_tokens // len(command.prompt) + 1
                running[command.id] = (command.prompt * repeats)[: command.max_tokens][::-1]
            elif isinstance(command, Abort):
                outputs += [Output(i, [], "abort") for i in command.ids if running.pop(i, None)]
        for sequence, tokens in running.items():
            outputs.append(Output(sequence, [tokens.pop()], None if tokens else "length"))
        running = {sequence: tokens for sequence, tokens in running.items() if tokens}
        channel.send(Progress(outputs, Stats(running=len(running))))
        due = max(due + period, time.monotonic() - 10 * period)
        time.sleep(max(due - time.monotonic(), 0))


def run_server(port: str, core: str) -> None:
    os.sched_setaffinity(0, {int(core)})
    overrides = ["device=cpu", "model.weights=random", "server.status_seconds=0"]
    config = compose([*overrides, f"server.port={port}"])
    plan = make_plan(config)
    uvloop.run(serve(config, plan, Supervisor(plan, rank_module=Path(__file__).stem)))


@dataclass
class Tally:
    tokens: int = 0
    events: int = 0
    first_token_seconds: list[float] = field(default_factory=list)


def draw_request(rng: random.Random, chat: bool) -> tuple[bytes, int]:
    count = rng.randint(128, 384)
    body = {"max_tokens": count, "stream": True, "stream_options": {"include_usage": True}}
    if chat:
        text = " ".join(rng.choices(["red", "naïve", "fruit", "龘", "tokens", "42"], k=100))
        body |= {"messages": [{"role": "user", "content": text}]}
    else:
        body |= {"prompt": rng.choices(range(300, 32000), k=256)}
    data, route = json.dumps(body), "chat/completions" if chat else "completions"
    head = f"POST /v1/{route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n{data}".encode(), count


async def client(port: int, requests: list[tuple[bytes, int]], tally: Tally, seed: int) -> None:
    rng = random.Random(seed)
    while True:
        request, count = rng.choice(requests)
        sent, first, reply = time.monotonic(), 0.0, b""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request)
            while chunk := await reader.read(2**16):
                reply += chunk
                first = first or (time.monotonic() if b"data: " in reply else 0.0)
        finally:
            writer.close()
        if b'"completion_tokens":%d,' % count not in reply:
            raise RuntimeError(f"asked for {count} tokens, and got {reply[-300:]!r}")
        tally.tokens += count
        tally.events += reply.count(b'"finish_reason"')
        tally.first_token_seconds.append(first - sent)


async def wait_until_healthy(port: int, server: psutil.Popen) -> None:
    while server.poll() is None:
        await asyncio.sleep(0.2)
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionError:
            continue
        writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        status = await reader.readline()
        writer.close()
        if b"200" in status:
            return
    raise RuntimeError("the server did not start")


async def measure(options: argparse.Namespace, port: int, server: psutil.Popen) -> None:
    await wait_until_healthy(port, server)
    rng, tally = random.Random(0), Tally()
    requests = [draw_request(rng, options.chat) for _ in range(512)]
    clients = asyncio.gather(*(client(port, requests, tally, i) for i in range(options.streams)))
    await asyncio.wait([clients], timeout=WARM_UP_SECONDS)
    tally.tokens, tally.events, tally.first_token_seconds = 0, 0, []
    began, busy_before = time.monotonic(), sum(server.cpu_times()[:2])
    await asyncio.wait([clients], timeout=options.seconds)
    seconds, busy = time.monotonic() - began, sum(server.cpu_times()[:2]) - busy_before
    if clients.done():
        clients.result()
    clients.cancel()
    await asyncio.gather(clients, return_exceptions=True)
    print(f"delivered           {tally.tokens / seconds:9,.0f} tokens/s")
    print(f"tokens per event    {tally.tokens / tally.events:9.1f}")
    print(f"server's core busy  {busy / seconds:9.0%}")
    print(f"first token, median {1e3 * statistics.median(tally.first_token_seconds):9.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--offered", type=float, default=100_000, help="tokens a second")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--chat", action="store_true", help="chats, in place of token ids")
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores or [core])
    server = psutil.Popen(
        [sys.executable, __file__, "server", str(port), str(core)],
        env=os.environ | {STEP_SECONDS: str(options.streams / options.offered)},
        stdin=subprocess.DEVNULL,
    )
    try:
        uvloop.run(measure(options, port, server))
    finally:
        if server.poll() is None:
            server.terminate()
        server.wait()


if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1].isdigit():  # a rank is given its parent's pid
        echo_rank(int(sys.argv[1]), sys.argv[2])
    elif sys.argv[1:2] == ["server"]:
        run_server(*sys.argv[2:])
    else:
        main()
