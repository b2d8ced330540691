"""All-reduces and serving on a machine with several GPUs.

    python benchmarks/multi_gpu.py --gpus 8 --model 14b-fp8 [override ...]
    python benchmarks/multi_gpu.py --gpus 8 model=deepseek quant=w8a8_int8 model.weights=random

It checks and times a block boundary with our all-reduce and with NCCL, and times NCCL alone on
larger tensors. Then it serves the model at tp=GPUS with each. --model is one of serving.py's.
Without it or any override, only the all-reduces are measured.
"""

import argparse
import os
import re
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from models import MODELS
from serving import ROOT, SCRATCH, WORKLOADS, checkpoint, rates, run_workload, server, workload_of

sys.path.insert(0, str(ROOT / "kernels"))

NCCL_KIB = (16, 1 << 10, 4 << 10, 128 << 10)


def time_all_reduces(rank: int, args: argparse.Namespace, store_path: str) -> None:
    import torch
    import torch.distributed as dist

    from framework.parallel.all_reduce import Trial, microseconds
    from framework.parallel.hosts import HostGroup
    from framework.parallel.stage_ranks import SetupFailed, StageRanks

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if args.share_device:
        os.environ.update(NCCL_HOSTID=str(rank), TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    device = torch.device("cuda", 0 if args.share_device else rank)
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream(device))
    store = dist.FileStore(store_path, args.gpus)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=args.gpus)
    stage = StageRanks(dist.new_group(backend="nccl"), HostGroup(dist.group.WORLD), store)
    lines = [f"Microseconds in a graph, on {args.gpus} of {torch.cuda.get_device_name(device)}"]
    try:
        trial = Trial(stage, sys.maxsize, args.width, torch.bfloat16, device)
        trial.check()
        form = "A boundary of {} tokens: triton {:.1f}, nccl {:.1f}"
        lines += [form.format(*timing) for timing in trial.time(in_graphs=True)]
    except SetupFailed as error:
        lines.append(f"Our all-reduce cannot run here: {error}")
    for kib in NCCL_KIB[:1] if args.share_device else NCCL_KIB:
        x = torch.zeros(kib * 512, dtype=torch.bfloat16, device=device)
        call = partial(dist.all_reduce, x, group=stage.devices)
        call()  # NCCL connects for each algorithm at its first use
        lines.append(f"NCCL alone on {kib} KiB: {microseconds(call, in_graph=True):.1f}")
    if rank == 0:
        print(*lines, sep="\n", flush=True)
    stage.share_numbers(0)
    os._exit(0)  # torch's own exit may wait on a peer that has gone


def serve_with_each(args: argparse.Namespace, log: Path) -> None:
    common = [f"tp={args.gpus}", f"parallel.share_device={str(args.share_device).lower()}"]
    written = checkpoint(args.model, args.scratch) if args.model else nullcontext([])
    with written as own:
        for choice in ("nccl", "auto"):
            log.write_text("")
            with server([*own, *common, *args.overrides, f"parallel.all_reduce={choice}"], log):
                found = {w: run_workload(workload_of(w)) for w in args.workloads.split(",")}
            cells = [f"{workload} {rate:,.1f}" for workload, rate in rates(found).items()]
            print(f"Tokens a second with parallel.all_reduce={choice}", *cells, sep=" | ")
            print(*re.findall("All-reduce: .*\n", log.read_text()), sep="", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--gpus", type=int, choices=range(2, 9), required=True)
    parser.add_argument("--width", type=int, default=7168, help="of the boundary that is timed")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--scratch", type=Path, default=SCRATCH)
    parser.add_argument("--share-device", action="store_true", help="to try it on one GPU")
    args = parser.parse_intermixed_args()
    from torch import cuda, multiprocessing

    if (seen := cuda.device_count()) < (1 if args.share_device else args.gpus):
        parser.error(f"--gpus {args.gpus}, and {seen} can be seen")
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(time_all_reduces, (args, f"{folder}/store"), args.gpus)
        if args.model or args.overrides:
            serve_with_each(args, Path(folder, "log"))


if __name__ == "__main__":
    main()
