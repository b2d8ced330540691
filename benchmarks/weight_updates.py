"""How long a broadcast update takes, and what a sleeping server keeps of the GPU.

    python benchmarks/weight_updates.py /path/to/Qwen3-8B [overrides]

This process is the trainer: it holds the checkpoint on the server's device. It sends changed
weights and then the original ones, so the output must first change and then come back.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.server import Server

SMALL = ("cache.pool_tokens=8192", "model.max_len=4096")


def timed(work: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
    began = time.monotonic()
    return work(*arguments), time.monotonic() - began


def report(**figures: object) -> None:
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(rounded), flush=True)


def output(server: Server) -> list:
    server.ok("/flush_cache")
    sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    body = {"input_ids": list(range(10, 210)), "sampling_params": sampling, "return_logprob": True}
    return server.ok("/generate", body)["meta_info"]["output_token_logprobs"]


def gpu_gigabytes(device: str) -> float | None:
    """In use on the whole GPU, so it counts this process too once that has loaded the weights."""
    if device == "cpu":
        return None
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    return pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used / 1e9


def measure_sleep(server: Server, first: list, device: str) -> None:
    awake = gpu_gigabytes(device)
    _, sleeping = timed(server.ok, "/release_memory_occupation")
    asleep = gpu_gigabytes(device)
    _, waking = timed(server.ok, "/resume_memory_occupation")
    report(awake_gb=awake, asleep_gb=asleep, sleep_seconds=sleeping, wake_seconds=waking)
    report(same_output_after_waking=output(server) == first)


def measure_updates(server: Server, first: list, tensors: dict[str, Any], backend: str) -> None:
    from examples.trainer import Server as Trainer

    trainer = Trainer(f"http://127.0.0.1:{server.port}")
    trainer.join(backend)
    name = next(name for name in tensors if name.endswith("down_proj.weight"))
    trainer.send({name: -tensors[name]}, "changed")
    report(output_changed=output(server) != first)
    replies, seconds = timed(trainer.send, tensors, "original")
    report(
        sent_gb=sum(tensor.nbytes for tensor in tensors.values()) / 1e9,
        buckets=len(replies),
        apply_seconds=sum(reply["apply_seconds"] for reply in replies),
        transfer_seconds=sum(reply["transfer_seconds"] for reply in replies),
        whole_seconds=seconds,
        same_output_after_update=output(server) == first,
    )
    trainer.leave()


def main(path: str, *overrides: str) -> None:
    device = "cpu" if "device=cpu" in overrides else "cuda"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with Server(f"model.path={path}", f"device={device}", *SMALL, *overrides) as server:
        import torch
        from safetensors.torch import load_file

        try:
            first = output(server.ready())
            measure_sleep(server, first, device)
            os.environ["NCCL_HOSTID"] = "trainer"  # or NCCL refuses two ranks on one GPU
            tensors: dict[str, Any] = {}
            with ThreadPoolExecutor() as threads:
                shards = sorted(Path(path).glob("*.safetensors"))
                for shard in threads.map(lambda file: load_file(file, device), shards):
                    tensors |= shard
            if device == "cuda":
                torch.cuda.synchronize()
            measure_updates(server, first, tensors, "nccl" if device == "cuda" else "gloo")
            _, seconds = timed(server.ok, "/update_weights_from_disk", {"model_path": path})
            report(from_disk_seconds=seconds, same_output=output(server) == first)
        finally:
            print(server.log[-3000:], file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
