"""A reply as a list of blocks (thought, text, call), each of which opens, grows and closes.

Responses and Messages both stream in this way. A whole reply is the same list, read at once.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import msgspec

from framework.frontend.call import Call
from framework.frontend.choice import Choice, Delta
from framework.frontend.errors import RequestError
from framework.frontend.frontend import Frontend
from framework.frontend.request import Params
from framework.server.wire import Exchange, encode

Event = dict[str, Any]
Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the called tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # the reply was stopped inside it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any] | None:
        """A call's arguments, or None if the model did not write a whole JSON object."""
        try:
            return msgspec.json.decode(self.text or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return None


class BlockExchange(Exchange):
    """A stream of named events. The last event ends it, with no `[DONE]`."""

    stream_end = b""

    def __init__(self, frontend: Frontend, body: Any, request_id: str) -> None:
        super().__init__(frontend, body, request_id)
        self.blocks: list[Block] = []

    def choose_model(self, params: Params) -> str:
        """The reply's `model`. Refuses an `n` other than 1."""
        if params.n != 1:
            raise RequestError("n", "must be 1: this API has one reply to a request")
        return self.reply_name(params.model, params.lora_path)

    def began(self, choice: Choice) -> Iterator[Event]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Event]:
        raise NotImplementedError

    def grew(self, block: Block, piece: str, delta: Delta) -> Iterator[Event]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Event]:
        raise NotImplementedError

    def ended(self, delta: Delta) -> Iterator[Event]:
        raise NotImplementedError

    def event(self, call: Call, delta: Delta) -> list[Event]:
        events = list(self.began(delta.choice)) if delta.first else []
        for each in delta.calls:  # the rest of an open call was written before all else
            if each.name is None:
                events += self._grow(each.arguments, delta)
        if delta.reasoning:
            events += self._continue("thought", delta.reasoning, delta)
        is_empty = delta.finish and not (self.blocks or delta.calls)
        if delta.text or delta.logprobs or is_empty:
            events += self._continue("text", delta.text, delta)
        for each in delta.calls:
            if each.name is not None:
                events += self._open(Block(len(self.blocks), "call", each.name, each.id or ""))
                events += self._grow(each.arguments, delta)
        if delta.finish:
            last = self.blocks[-1]
            in_call = delta.finish == "stop" and last.kind == "call" and last.arguments() is None
            last.cut = in_call or delta.finish in ("length", "abort")
            events += [*self.closed(last), *self.ended(delta)]
        return events

    def frame(self, event: list[Event] | None) -> bytes:
        named = ((each["type"].encode(), encode(each)) for each in event or ())
        return b"".join(b"event: %b\ndata: %b\n\n" % pair for pair in named)

    def thought_tokens(self, choice: Choice) -> int:
        """The tokens from the start of the reply to the end of its thought's text."""
        thought = "".join(block.text for block in self.blocks if block.kind == "thought").encode()
        if not thought:
            return 0
        pieces = list(map(self.model.token_bytes, choice.tokens))
        end = max(b"".join(pieces).find(thought), 0) + len(thought)
        return min(bisect_left(list(accumulate(map(len, pieces))), end) + 1, len(pieces))

    def _continue(self, kind: Kind, piece: str, delta: Delta) -> Iterator[Event]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(len(self.blocks), kind))
        yield from self._grow(piece, delta)

    def _open(self, block: Block) -> Iterator[Event]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _grow(self, piece: str, delta: Delta) -> Iterator[Event]:
        if piece or delta.logprobs:
            self.blocks[-1].pieces.append(piece)
            yield from self.grew(self.blocks[-1], piece, delta)
