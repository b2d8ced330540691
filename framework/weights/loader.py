"""Filling a built model from a source, with progress."""

import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

import torch
from msgspec import structs
from rich.console import Console
from rich.progress import Progress

from framework.architecture import Architecture, DraftSpec
from framework.planner.plan import Plan
from framework.processes import without_gc
from framework.weights.cache_scales import read_cache_scales
from framework.weights.checkpoint import CheckpointSource, map_checkpoint
from framework.weights.random import RandomSource
from framework.weights.source import Source

logger = logging.getLogger(__name__)

GPU_READERS = 6  # enough to keep the link busy while pages of the files fault in
LOG_SECONDS = 10


class Loadable(Protocol):
    @property
    def nbytes(self) -> int: ...

    def load(self, source: Source) -> None:
        """Slice, convert and copy into storage whose address never changes."""


def open_source(plan: Plan, architecture: Architecture | DraftSpec, device: torch.device) -> Source:
    checkpoint = plan.checkpoint
    if isinstance(architecture, DraftSpec) and plan.speculation and plan.speculation.checkpoint:
        checkpoint = plan.speculation.checkpoint
    if checkpoint.random_weights:
        return RandomSource(plan.seed, device)
    tensors = map_checkpoint(checkpoint.path, checkpoint.revision, architecture)
    with without_gc():
        return CheckpointSource(architecture, tensors, plan.quantization.storage)


def with_cache_scales(plan: Plan, architecture: Architecture, source: Source) -> Plan:
    if not (plan.cache.fp8 and isinstance(source, CheckpointSource)):
        return plan
    scales = read_cache_scales(architecture, source.entries)
    return structs.replace(plan, cache=structs.replace(plan.cache, scales=scales))


def load(parts: Sequence[Loadable], source: Source, device: torch.device, quiet: bool) -> None:
    def load_part(part: Loadable) -> int:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        part.load(source)
        return part.nbytes

    readers = min(GPU_READERS, os.cpu_count() or 1) if device.type == "cuda" else 1
    total, done, logged = sum(part.nbytes for part in parts), 0, time.monotonic()
    console = Console(stderr=True)
    has_bar = console.is_terminal and not quiet
    pool = ThreadPoolExecutor(readers)
    try:
        with Progress(console=console, transient=True, disable=not has_bar) as bar:
            task = bar.add_task("Loading weights", total=total)
            for future in as_completed([pool.submit(load_part, part) for part in parts]):
                done += future.result()
                bar.update(task, completed=done)
                if not (has_bar or quiet) and time.monotonic() > logged + LOG_SECONDS:
                    logger.info("Loading weights: %.1f of %.1f GB", done / 1e9, total / 1e9)
                    logged = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
