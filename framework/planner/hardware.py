"""The machine to plan for: this one, asked through NVML, or one described in conf/hardware."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from framework.arithmetic import cdiv
from framework.config.schema import Config, Gpu
from framework.errors import ConfigError
from framework.planner.plan import AS_CONFIGURED
from framework.planner.toolchain import check_driver, torch_cuda

GIB = 2**30
HOPPER = 90  # its compute capability


@dataclass(frozen=True, kw_only=True)
class Hardware:
    reason: str
    memory_bytes: int  # of one GPU, or all RAM
    gpu: Gpu | None = None
    gpu_count: int | None = None  # None: a described machine has as many as it takes
    free_bytes: int | None = None  # what other programs leave of a real GPU
    nodes: int = 1  # machines like this one

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.gpu else "cpu"

    @property
    def name(self) -> str:
        return self.gpu.name if self.gpu else "CPU"

    @property
    def host_bytes(self) -> int | None:
        """Its RAM; None for a machine that is only described."""
        return None if self.gpu and self.gpu_count is None else _ram_bytes()

    def ranks_on_node(self, ranks: int) -> int:
        return cdiv(ranks, self.nodes)

    def why_older_than(self, sm: int) -> str | None:
        if self.gpu and self.gpu.sm < sm:
            return f"needs sm_{sm} or newer, and the {self.name} is sm_{self.gpu.sm}"
        return None


def find_hardware(config: Config, nodes: int = 1) -> Hardware:
    return replace(_find_on_node(config), nodes=nodes)


def on_real_gpu(config: Config) -> Config:
    """The config for this machine's GPU, in place of a described one."""
    return structs.replace(config, device="cuda", hardware=config.catalog.hardware["auto"])


def _find_on_node(config: Config) -> Hardware:
    named = config.hardware
    if {config.device, named.device} == {"cpu", "cuda"}:
        raise ConfigError(
            f"device={config.device} contradicts hardware={named.name}; leave one of them auto"
        )
    if config.asks_for_cpu:
        return Hardware(reason=AS_CONFIGURED, memory_bytes=_ram_bytes())
    if named.gpu:
        memory = int(named.gpu.memory_gib * GIB)
        return Hardware(reason=f"hardware={named.name}", memory_bytes=memory, gpu=named.gpu)
    found = _detect(config)
    if isinstance(found, Hardware):
        return found
    if "cuda" in (config.device, named.device):
        raise ConfigError(
            f"device=cuda: {found}. Use device=cpu, or see what a GPU would do with "
            "task=plan hardware=h100"
        )
    return Hardware(reason=found, memory_bytes=_ram_bytes())


def _detect(config: Config) -> Hardware | str:
    """This machine's GPUs, or why none can be used."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return "no NVIDIA driver was found"
    try:
        handles = visible_handles(pynvml)
        if not handles:
            return "no GPU is visible; check CUDA_VISIBLE_DEVICES"
        if torch_cuda() is None:
            return "the installed torch is a CPU-only build; install a CUDA build to use the GPU"
        with suppress(pynvml.NVMLError):  # without libcuda; torch then gives the cause
            newest_cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
            check_driver(pynvml.nvmlSystemGetDriverVersion(), newest_cuda)
        used = handles[: config.ranks]
        cards = [_read_card(pynvml, handle) for handle in used]
    except pynvml.NVMLError as error:
        return f"the NVIDIA driver failed ({error})"
    finally:
        pynvml.nvmlShutdown()
    gpu = min((gpu for gpu, _ in cards), key=lambda gpu: (gpu.memory_gib, gpu.sm))
    for known in config.catalog.hardware.values():
        if known.gpu and re.search(rf"\b{re.escape(known.gpu.name)}$", gpu.name):
            gpu = structs.replace(known.gpu, name=gpu.name, sm=gpu.sm, memory_gib=gpu.memory_gib)
    return Hardware(
        reason=f"found {len(handles)} x {gpu.name}",
        memory_bytes=int(gpu.memory_gib * GIB),
        gpu=gpu,
        gpu_count=len(handles),
        free_bytes=min(free for _, free in cards),
    )


def visible_handles(nvml: Any) -> list[Any]:
    handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    visible = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            matches = handles[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [nvml.nvmlDeviceGetHandleByUUID(entry)]
        else:
            matches = [h for h in handles if entry and nvml.nvmlDeviceGetUUID(h).startswith(entry)]
        if len(matches) != 1:
            break  # as CUDA does, at the first entry that names no device
        visible += matches
    return visible


def _read_card(nvml: Any, handle: Any) -> tuple[Gpu, int]:
    """A GPU, and its free bytes."""
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        total, free = memory.total - memory.reserved, memory.free  # the total that CUDA reports
    except nvml.NVMLError:
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        except nvml.NVMLError_NotSupported:  # the GPU shares the host's memory
            total = free = _ram_bytes()
    with suppress(nvml.NVMLError):  # only a MIG slice has a parent, which knows its generation
        handle = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    gpu = Gpu(name=nvml.nvmlDeviceGetName(handle), sm=10 * major + minor, memory_gib=total / GIB)
    return gpu, free


def _ram_bytes() -> int:
    """Physical memory, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
