"""Several nodes: the first serves, and each other one relays for the ranks that it started.

One TCP connection joins each to the first. When it closes, for any reason, both ends stop.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import signal
import socket
import struct
from typing import Any

import msgspec

from framework.engine.workers import OnEvent, Workers
from framework.errors import PartitaError
from framework.planner.plan import Plan
from framework.protocol import Command, Event, Failed, Invitation, Ready

logger = logging.getLogger(__name__)

SECRET_BYTES = 16
HELLO = struct.Struct(f"!{2 * SECRET_BYTES}sI")  # the secret, and the node's index
HEADER = struct.Struct("!IQ")  # the rank, and the message's size
HELLO_SECONDS = 10
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}  # for a node that vanishes


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.close = writer.close
        raw = writer.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, rank: int, message: Command | Event) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(HEADER.pack(rank, len(data)) + data)

    async def receive(self, decoder: msgspec.msgpack.Decoder) -> tuple[int, Any] | None:
        """None once the other end has gone."""
        try:
            rank, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return rank, decoder.decode(await self._reader.readexactly(size))
        except (OSError, asyncio.IncompleteReadError):
            return None


class OtherNodes:
    """The serving node's handle on the ranks of the others."""

    def __init__(self, plan: Plan, on_event: OnEvent) -> None:
        self._launch, self._on_event = plan.launch, on_event
        self._share = plan.parallel.ranks // plan.launch.count
        self._secret = secrets.token_hex(SECRET_BYTES)
        self._connections: dict[int, _Connection] = {}
        self._server: asyncio.Server | None = None

    async def listen(self) -> Invitation:
        """On the interface that leads to torchrun's store, which every node can reach."""
        host = _address_towards(self._launch.store_host, self._launch.store_port)
        self._server = await asyncio.start_server(self._attend, host, 0)
        logger.info("Waiting for %d more of torchrun's processes", self._launch.count - 1)
        return Invitation(host, self._server.sockets[0].getsockname()[1], self._secret)

    def send(self, rank: int, command: Command) -> None:
        self._connections[rank // self._share].send(rank, command)

    def close(self, farewell: Failed) -> None:
        """The other nodes exit with the status of `farewell`."""
        if self._server:
            self._server.close()
        for connection in self._connections.values():
            connection.send(0, farewell)
            connection.close()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                hello = await asyncio.wait_for(reader.readexactly(HELLO.size), HELLO_SECONDS)
            except (OSError, asyncio.IncompleteReadError):
                return
            secret, index = HELLO.unpack(hello)
            if not hmac.compare_digest(secret, self._secret.encode()):
                return
            connection = self._connections[index] = _Connection(reader, writer)
            decoder = msgspec.msgpack.Decoder(Event)
            while received := await connection.receive(decoder):
                self._on_event(*received)
            rank = index * self._share
            self._on_event(rank, Failed(f"the node of rank {rank} has gone", 1))


class Relay:
    """The whole life of a node that does not serve."""

    def __init__(self, plan: Plan) -> None:
        self._index = plan.launch.index
        self._workers = Workers(plan, self._on_event)
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[Failed] = self._loop.create_future()
        self._invitation: asyncio.Future[Invitation] = self._loop.create_future()
        self._events: list[tuple[int, Event]] = []  # from before the connection
        self._connection: _Connection | None = None
        self._loading = len(self._workers.ranks)

    async def run(self, drain_seconds: float) -> None:
        self._loop.add_signal_handler(signal.SIGINT, self._stop_after, 0)
        self._loop.add_signal_handler(signal.SIGTERM, self._stop_after, drain_seconds)
        relaying = asyncio.create_task(self._relay())
        try:
            self._workers.start()
            outcome = await self._outcome
        finally:
            relaying.cancel()
            if self._connection:
                self._connection.close()
            self._workers.kill()
            await self._workers.ended()
        if outcome.exit_status:
            raise outcome.error()

    async def _relay(self) -> None:
        invitation = await self._invitation
        try:
            reader, writer = await asyncio.open_connection(invitation.host, invitation.port)
        except OSError as error:
            return self._end(
                Failed(f"cannot reach the serving node at {invitation.host}: {error}", 1)
            )
        writer.write(HELLO.pack(invitation.secret.encode(), self._index))
        self._connection = _Connection(reader, writer)
        for rank, event in self._events:
            self._connection.send(rank, event)
        decoder = msgspec.msgpack.Decoder(Command | Failed)
        while received := await self._connection.receive(decoder):
            if isinstance(received[1], Failed):
                return self._end(received[1])
            self._workers.send(*received)
        self._end(Failed("the serving node has gone", 1))

    def _on_event(self, rank: int, event: Event) -> None:
        if isinstance(event, Invitation):
            return self._invitation.set_result(event)
        if self._connection:
            self._connection.send(rank, event)
        else:
            self._events.append((rank, event))
        if isinstance(event, Failed):
            self._end(event)
        elif isinstance(event, Ready):
            self._loading -= 1

    def _stop_after(self, seconds: float) -> None:
        """A job's nodes are signalled together, and the first needs these ranks while it drains."""
        self._loop.call_later(0 if self._loading else seconds, self._end, Failed("", 0))

    def _end(self, outcome: Failed) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)


def _address_towards(host: str, port: int) -> str:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only picks a route: nothing is sent
            return str(probe.getsockname()[0])
    except OSError as error:
        raise PartitaError(f"torchrun's MASTER_ADDR={host} cannot be reached: {error}") from None
