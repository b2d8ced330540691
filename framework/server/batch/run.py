"""Keeps the engine full from a list of lines, and writes their records in order."""

import asyncio
from collections import deque
from typing import Any

from framework.frontend.progress import progress_bar
from framework.server.batch.files import Line, ResultFile
from framework.server.batch.lines import Answerer

# Lines are started this many batches ahead, so that one long reply does not leave the engine idle.
BATCHES_AHEAD = 16


async def run_batch(
    answerer: Answerer, lines: list[Line], results: ResultFile, max_running: int
) -> None:
    if results.corrected:
        results.replace(await asyncio.gather(*map(answerer.record, results.corrected)))
    waiting = deque(lines[results.written :])
    started: deque[asyncio.Task[dict[str, Any]]] = deque()
    try:
        with progress_bar(len(lines), shown=None) as advance_to:
            while waiting or started:
                advance_to(results.written)
                while waiting and len(started) < BATCHES_AHEAD * max_running:
                    started.append(asyncio.create_task(answerer.record(waiting.popleft())))
                results.append(await started.popleft())
            advance_to(results.written)
    finally:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)
