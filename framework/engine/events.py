"""Publishing the prefix cache's changes for routers outside."""

import itertools
import time

import msgspec
import zmq

from framework.cache.journal import Journal
from framework.engine.loop import Channel
from framework.errors import ConfigError
from framework.protocol import Event

BACKLOG = 100_000  # messages; a subscriber that falls further behind sees a gap in the numbers


class Publishing:
    """A `Channel` that also publishes what the journal holds, whenever the loop reports."""

    def __init__(self, channel: Channel, journal: Journal, address: str, replica: int) -> None:
        self._channel, self._journal, self._replica = channel, journal, replica
        self.receive, self._numbers = channel.receive, itertools.count()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, BACKLOG)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            raise ConfigError(f"cache.events: cannot publish on {address}: {error}") from None

    def send(self, event: Event) -> None:
        if changes := self._journal.take():
            payload = msgspec.msgpack.encode((time.time(), changes, self._replica))
            self._socket.send_multipart((b"", next(self._numbers).to_bytes(8), payload))
        self._channel.send(event)
