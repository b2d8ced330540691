"""The machine that a measurement runs on, and the memory that a server takes of it."""

import contextlib

import psutil
import pynvml
from msgspec import structs

from framework.config.schema import Config
from framework.planner.hardware import find_hardware
from framework.planner.plan import Plan


def count_gpus(config: Config) -> int:
    return 1 if config.parallel.share_device else config.dp * config.pp * config.tp


def describe_machine(config: Config, plan: Plan) -> tuple[str, int]:
    """The device's name, and how many of them the deployment takes."""
    if plan.device == "cpu":
        return "CPU", 1
    real = structs.replace(config, device="cuda", hardware=config.catalog.hardware["auto"])
    return find_hardware(real).name, count_gpus(config)


def gpu_bytes_in_use() -> int:
    """Over all GPUs. A container hides which process holds what, so callers take differences."""
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        total = 0
        for handle in handles:
            with contextlib.suppress(pynvml.NVMLError):  # MIG and unified memory do not say
                total += int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
        return total
    finally:
        pynvml.nvmlShutdown()


def resident_bytes(pid: int) -> int:
    """Of a process and all that it has started."""
    total = 0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total
