"""The machine that a measurement runs on, and the memory that a server takes of it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from framework.config.schema import Config
from framework.planner.hardware import find_hardware, on_real_gpu, visible_handles
from framework.planner.plan import Plan

IDLE_SHARE = 0.02  # of its memory, that a GPU with nothing on it may still have in use


@dataclass(frozen=True)
class GpuUse:
    uuid: str
    name: str
    idle: bool


def survey_gpus() -> list[GpuUse]:
    """The visible ones; none without a working driver, which the planner will report."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [
            GpuUse(pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetName(each), _is_idle(each))
            for each in visible_handles(pynvml)
        ]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _is_idle(handle: Any) -> bool:
    """A container sees the memory of other containers' processes, but not the processes."""
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            return False
    with contextlib.suppress(pynvml.NVMLError):  # unified memory does not say
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        return bool(memory.used <= IDLE_SHARE * memory.total)
    return True


def count_gpus(config: Config) -> int:
    return 1 if config.parallel.share_device else config.ranks


def describe_machine(config: Config, plan: Plan) -> tuple[str, int]:
    """The device's name, and how many of them the deployment takes."""
    if plan.device == "cpu":
        return "CPU", 1
    return find_hardware(on_real_gpu(config)).name, count_gpus(config)


def _sum_over_gpus(read: Callable[[Any], int]) -> int:
    pynvml.nvmlInit()
    try:
        total = 0
        for handle in visible_handles(pynvml):
            with contextlib.suppress(pynvml.NVMLError):  # MIG and unified memory do not say
                total += int(read(handle))
        return total
    finally:
        pynvml.nvmlShutdown()


def gpu_bytes_in_use() -> int:
    """Over the visible GPUs. A container hides who holds what, so callers take differences."""
    return _sum_over_gpus(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used)


def _family(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def gpu_bytes_held(pid: int) -> int:
    """By a process and all that it has started; 0 where a container hides who holds what."""
    pids = {process.pid for process in _family(pid)}
    return _sum_over_gpus(
        lambda handle: sum(
            holder.usedGpuMemory or 0
            for holder in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            if holder.pid in pids
        )
    )


def resident_bytes(pid: int) -> int:
    """Of a process and all that it has started."""
    total = 0
    for process in _family(pid):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
