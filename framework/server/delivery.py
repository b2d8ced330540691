"""Runs an exchange over a connection. A client that leaves frees its request."""

import asyncio

from framework.frontend.call import Call
from framework.frontend.choice import Choice
from framework.frontend.errors import CallError
from framework.server.connection import Connection
from framework.server.wire import Exchange

_INLINE_VALUES = 4096  # a reply with more is rendered in a thread, so that streams go on
_CHOICES_AT_ONCE = 32  # of a stream; then the other streams get a turn


async def deliver(exchange: Exchange, connection: Connection) -> None:
    frontend = exchange.frontend
    watcher = asyncio.ensure_future(connection.closed())
    call = connection.call = await _submit(exchange, watcher)
    watcher.add_done_callback(lambda _: frontend.release(call))
    try:
        if exchange.stream:
            await _stream(exchange, call, connection)
        else:
            await _whole(exchange, call, connection)
    except CallError as error:
        raise exchange.in_own_terms(error) from None
    finally:
        watcher.cancel()
        frontend.release(call)


async def _submit(exchange: Exchange, watcher: asyncio.Future[None]) -> Call:
    """Submit, unless the client leaves first, as it may while its grammar waits for a check."""
    try:
        async with asyncio.timeout(None) as timeout:

            def give_up(_: object) -> None:
                if waiting:
                    timeout.reschedule(0)

            waiting = True
            watcher.add_done_callback(give_up)
            try:
                return await exchange.submit()
            except BaseException:
                watcher.cancel()
                raise
            finally:
                waiting = False
    except TimeoutError:
        raise CallError("the client left", 499) from None


async def _whole(exchange: Exchange, call: Call, connection: Connection) -> None:
    deltas = await call.collect()
    if sum(map(_values, call.choices)) <= _INLINE_VALUES:
        await connection.reply(exchange.whole(call, deltas))
    else:
        await connection.reply(await asyncio.to_thread(exchange.whole, call, deltas))


async def _stream(exchange: Exchange, call: Call, connection: Connection) -> None:
    if any(choice.admitted.submit.grammar for choice in call.choices):
        await call.wait()  # the engine may yet refuse the grammar, and that deserves a status
    await connection.open_stream(exchange)
    frame = exchange.frame
    events = b"".join(map(frame, exchange.first_events(call)))
    scored = any(choice.admitted.submit.logprobs for choice in call.choices)
    most = 1 if scored else _CHOICES_AT_ONCE
    while True:
        await call.wait()
        events += b"".join([frame(exchange.event(call, delta)) for delta in call.read(most)])
        if call.over:
            return await connection.end_stream(events + frame(exchange.last_event(call)))
        if events:
            await connection.send({"type": "http.response.body", "body": events, "more_body": True})
            events = b""
        if call.unread:
            await asyncio.sleep(0)


def _values(choice: Choice) -> int:
    """A rough measure of the work of rendering a choice."""
    wanted = choice.admitted.submit.logprobs
    per_position = 1 + wanted.top + len(wanted.token_ids) if wanted else 0
    positions = len(choice.logprobs) + len(choice.prompt_logprobs)
    plain = len(choice.pooled) + len(choice.tokens) + len(choice.prompt) // 4  # it may be echoed
    return positions * per_position + plain // 16 + len(choice.experts)
