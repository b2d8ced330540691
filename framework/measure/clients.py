"""Sending a workload's requests as streams, and timing each one."""

import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from http import HTTPStatus
from itertools import chain, repeat
from multiprocessing.connection import Connection
from typing import NamedTuple

import aiohttp
import msgspec
import uvloop

from framework.errors import PartitaError
from framework.measure.endpoint import CALL_SECONDS, Endpoint
from framework.measure.workloads import Request
from framework.processes import allow_many_connections, die_with_parent

CLIENTS_PER_PROCESS = 64  # with more, the time to read their streams shows in the figures
FORK_SECONDS = 0.2
TAIL_BYTES = 4096  # enough for a stream's last events


class Timing(msgspec.Struct, array_like=True):
    """Times are of `time.monotonic`, which all processes of a machine share."""

    place: str
    sent: float
    first: float = 0.0
    done: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    status: int = 0
    error: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    usage: _Usage


class _Call(NamedTuple):
    request: Request
    body: bytes
    due: float | None  # seconds after the start; None: when a client is free


_Conversation = list[_Call]  # one client sends them in turn


def send(
    endpoint: Endpoint,
    model: str,
    requests: Sequence[Request],
    clients: int,
    arrivals: Sequence[float] | None = None,
) -> list[Timing]:
    """Send in a closed loop of `clients`, or at the `arrivals` however many are in flight."""
    allow_many_connections()
    streamed = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    bodies = (msgspec.json.encode(streamed | each.fields) for each in requests)
    conversations: list[_Conversation] = []
    for call in map(_Call, requests, bodies, arrivals or repeat(None)):
        if call.request.follows:
            conversations[-1].append(call)
        else:
            conversations.append([call])
    in_flight = len(conversations) // 2 if arrivals else min(clients, len(conversations))
    count = min(in_flight // CLIENTS_PER_PROCESS, (os.cpu_count() or 1) // 2)
    if count < 2:
        return uvloop.run(_drive(endpoint, conversations, clients, time.monotonic()))
    context, start = multiprocessing.get_context("fork"), time.monotonic() + FORK_SECONDS
    with ExitStack() as stack:
        readers = []
        for index in range(count):
            reader, writer = context.Pipe(duplex=False)
            share = endpoint, conversations[index::count], len(range(index, clients, count)), start
            worker = context.Process(target=_work, args=(os.getpid(), writer, *share))
            worker.start()
            writer.close()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            readers.append(stack.enter_context(reader))
        try:
            parts = [msgspec.msgpack.decode(r.recv_bytes(), type=list[Timing]) for r in readers]
        except EOFError:
            raise PartitaError("a process that was sending requests has died") from None
    return [timing for part in parts for timing in part]


def _work(
    parent: int,
    pipe: Connection,
    endpoint: Endpoint,
    conversations: list[_Conversation],
    clients: int,
    start: float,
) -> None:
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    pipe.send_bytes(
        msgspec.msgpack.encode(uvloop.run(_drive(endpoint, conversations, clients, start)))
    )


async def _drive(
    endpoint: Endpoint, conversations: list[_Conversation], clients: int, start: float
) -> list[Timing]:
    timings = []

    async def client(queue: Iterator[_Conversation]) -> None:
        for call in chain.from_iterable(queue):
            if call.due is not None:
                await asyncio.sleep(start + call.due - time.monotonic())
            # From when it was due, so that a late sender cannot hide a queue.
            sent = time.monotonic() if call.due is None else min(start + call.due, time.monotonic())
            timings.append(await _time(session, endpoint, call, sent))

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=CALL_SECONDS, sock_read=CALL_SECONDS),
        headers=endpoint.headers(),
    ) as session:
        await asyncio.sleep(start - time.monotonic())
        closed_loop = conversations[0][0].due is None
        queues = (
            [iter(conversations)] * clients
            if closed_loop
            else [iter([each]) for each in conversations]
        )
        await asyncio.gather(*map(client, queues))
    return timings


async def _time(
    session: aiohttp.ClientSession, endpoint: Endpoint, call: _Call, sent: float
) -> Timing:
    timing, tail = Timing(call.request.place, sent), b""
    url = endpoint.url + call.request.route
    try:
        async with session.post(url, data=call.body, allow_redirects=False) as response:
            timing.status = response.status
            async for data in response.content.iter_any():
                tail = tail[-TAIL_BYTES:] + data
                if not timing.first and b'"choices"' in tail:
                    timing.first = time.monotonic()
    except (aiohttp.ClientError, TimeoutError) as error:
        timing.error = f"{type(error).__name__}: {error}"
    timing.done = time.monotonic()
    if timing.error is None and timing.status != HTTPStatus.OK:
        timing.error = endpoint.explain(timing.status, tail)
    elif timing.error is None:
        _read_usage(timing, tail, call.request, endpoint)
    return timing


def _read_usage(timing: Timing, tail: bytes, request: Request, endpoint: Endpoint) -> None:
    """The server's own counts, since one event may hold several tokens."""
    events = [line[5:].strip() for line in tail.splitlines() if line.startswith(b"data:")]
    last = next((event for event in reversed(events) if event != b"[DONE]"), tail)
    try:
        usage = msgspec.json.decode(last, type=_Event).usage
    except (msgspec.DecodeError, UnicodeError):
        timing.error = f"the stream ended without usage, after {endpoint.explain(200, last)}"
        return
    timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens
    timing.first = timing.first or timing.done
    if request.forced_tokens not in (None, usage.completion_tokens):
        timing.error = (
            f"asked for {request.forced_tokens} tokens with ignore_eos, "
            f"and got {usage.completion_tokens}"
        )
