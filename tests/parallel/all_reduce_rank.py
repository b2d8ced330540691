"""One of two ranks that set up our all-reduce as a server's do. Each program asserts for itself.

On the CPU, Triton's interpreter runs the kernel over shared files, and the timings are made up.
"""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import triton.language as tl
from msgspec import structs

from framework.engine.rendezvous import join
from framework.engine.sockets import Assignment
from framework.factory.executor import build_executor
from framework.logs import configure_logging
from framework.parallel import all_reduce
from framework.parallel.stage_ranks import StageRanks
from framework.processes import import_path
from partita_kernels.all_reduce import fused
from partita_kernels.launch import survey
from partita_kernels.operands import Activations
from tests.support.engine import LocalEngine, plan_for, random_prompts
from tests.support.server import ENVIRONMENT, PATIENCE


def host_timer():
    """For the interpreter, which runs no assembly."""
    return tl.full((), time.monotonic_ns(), tl.int64)


def run_on_two_ranks(program, folder, *arguments):
    """Rank 0's log."""
    logs, processes = [folder / f"{rank}.log" for rank in range(2)], []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place = (listener.getsockname()[1], listener.fileno(), folder)
        try:
            for rank, log in enumerate(logs):
                words = (sys.executable, "-P", __file__, program.__name__, rank, *place, *arguments)
                with log.open("w") as output:
                    process = subprocess.Popen(
                        list(map(str, words)),
                        env=os.environ | ENVIRONMENT | {"PYTHONPATH": import_path()},
                        stdout=output,
                        stderr=output,
                        pass_fds=[listener.fileno()],
                    )
                processes.append(process)
            statuses = [process.wait(PATIENCE) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert statuses == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
    return logs[0].read_text()


def with_choice(plan, choice):
    return structs.replace(plan, parallel=structs.replace(plan.parallel, all_reduce=choice))


def stand_in_for_the_gpu(folder):
    names = itertools.count()

    def shared_files(stage, shape, dtype, device):
        name, size = next(names), torch.Size(shape).numel()
        files = (str(folder / f"{name}-{rank}") for rank in range(2))
        return [torch.from_file(f, shared=True, size=size, dtype=dtype).view(shape) for f in files]

    StageRanks.symmetric_memory, fused.globaltimer = shared_files, host_timer
    all_reduce.precompiling, all_reduce.load_kernels = survey, list
    torch.cuda.synchronize = lambda: None


def on_the_cpu(meet, folder, *checkpoints):
    stand_in_for_the_gpu(folder)
    small = ("tp=2", "scheduler.max_batch_tokens=5", "scheduler.max_running=2")
    plan, cpu = with_choice(plan_for(checkpoints[0], *small), "auto"), torch.device("cpu")
    world = meet(plan)

    def prove(plan, times=(1, 1, 1, 2, 2, 2)):
        """`times` are ours for 1, 4 and 5 tokens, and then NCCL's."""
        with patch.object(all_reduce, "microseconds", side_effect=times):
            return all_reduce.prove_all_reduce(world.stage_ranks, plan, cpu)

    def on_rank_1(*patched):
        return patch.object(*patched) if world.rank else nullcontext()

    # Rank 1 alone finds ours slower for 4 tokens.
    assert prove(plan, (1, 1 + 2 * world.rank, 1, 2, 2, 2)).most_tokens == 1
    assert prove(plan, (3, 1, 1, 2, 2, 2)) is None
    assert prove(with_choice(plan, "triton"), (3, 3, 3, 2, 2, 2)).most_tokens == 5
    with on_rank_1(fused.FusedAllReduce, "over", lambda *_: 1 / 0):
        assert prove(plan) is None
    right = all_reduce.Trial._by_triton
    with on_rank_1(all_reduce.Trial, "_by_triton", lambda self, x, y: right(self, x + 1, y)):
        assert prove(plan) is None
    with (
        patch.object(all_reduce, "TRIAL_WAIT_SECONDS", 0.05),
        on_rank_1(all_reduce.Trial, "_by_triton", lambda self, x, y: Activations(y)),
    ):
        assert prove(plan) is None

    for path in checkpoints:
        plan = with_choice(plan_for(path, *small), "auto")
        engine, prompts = LocalEngine(plan, build_executor(plan, world)[0]), random_prompts(7)
        world.group.fused = None
        (expected,) = engine.complete(prompts, 3)
        engine.restart()
        world.group.fused = ours = replace(prove(plan), most_tokens=2)  # the first chunk is larger
        with patch.object(fused, "launch", wraps=fused.launch) as launch:
            (found,) = engine.complete(prompts, 3)
        assert launch.call_count == 3 * (1 + len(engine.runner.model.branches)), launch.call_count
        assert found.tokens == expected.tokens and not ours.timed_out()
        for entry, wanted in zip(found.logprobs, expected.logprobs, strict=True):
            assert entry.logprob == pytest.approx(wanted.logprob, abs=1e-4)


def on_the_gpu(meet, folder, checkpoint):
    overrides = ("device=cuda", "tp=2", "parallel.share_device=true", "dtype=bfloat16")
    plan = plan_for(
        checkpoint, *overrides, "scheduler.max_batch_tokens=4", "scheduler.max_running=2"
    )
    world, device = meet(plan), torch.device("cuda", 0)
    torch.cuda.set_stream(torch.cuda.Stream())
    ours = all_reduce.prove_all_reduce(world.stage_ranks, with_choice(plan, "triton"), device)
    assert ours and ours.fatal, "it fell back to NCCL; rank 0's log says why"
    partials = torch.zeros(1, 1, ours.width, dtype=ours.dtype, device=device)
    ours.sum(partials)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total = ours.sum(partials)
    for replay in range(40):
        time.sleep(0.01 * (replay % 3 == world.rank))
        partials.fill_(replay + 100 * world.rank)
        graph.replay()
        assert (total == 2 * replay + 100).all(), f"replay {replay} gave {total}"
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="device-side assert"):
            replace(ours, seconds=0.2).sum(partials).tolist()


if __name__ == "__main__":
    name, rank, port, descriptor, folder, *arguments = sys.argv[1:]

    def meet(plan):
        place = {"store_host": "127.0.0.1", "store_port": int(port)}
        own = None if int(rank) else int(descriptor)
        worlds.append(
            join(Assignment(plan=plan, rank=int(rank), store_descriptor=own, **place), print)
        )
        return worlds[0]

    worlds = []
    configure_logging()
    try:
        globals()[name](meet, Path(folder), *arguments)
        worlds[0].everyone.share_numbers(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # as a rank does: a broken device could hang a normal exit
