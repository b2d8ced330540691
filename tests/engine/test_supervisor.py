import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest
import uvloop

from framework.control import FlushCache, Pause, Resume, StopProfile
from framework.engine.supervisor import Supervisor
from framework.errors import ConfigError, PartitaError
from framework.planner.plan import Backend, CachePlan, Checkpoint, Plan, Quantization, SchedulerPlan
from framework.processes import PACKAGE_ROOT
from framework.protocol import Submit
from tests.scheduler.paged_model import expected
from tests.support.server import is_running, wait_for

RANK = "tests.engine.stand_in_rank"
PATIENCE = 30  # seconds before a test that hangs is failed
PARENT = f"""
import asyncio, sys, msgspec
from framework.engine.supervisor import Supervisor
from framework.planner.plan import Plan

async def serve():
    await Supervisor(msgspec.json.decode(sys.argv[1], type=Plan), {RANK!r}).start(id, id)
    print("torch" in sys.modules, flush=True)
    await asyncio.Event().wait()

asyncio.run(serve())
"""


def make_plan(folder, behaviour="works", watchdog_seconds=60.0):
    backend = Backend("unused", "unused")
    return Plan(
        checkpoint=Checkpoint(path=str(folder), family="unused", config={}),
        served_name=behaviour,
        max_len=4096,
        device="cpu",
        dtype="float32",
        memory_fraction=0.9,
        seed=0,
        cache_dir=str(folder),
        cuda_graphs=False,
        quantization=Quantization(),
        ops=backend,
        attention=backend,
        moe=backend,
        sampler=backend,
        cache=CachePlan(reuse_prefixes=True, page_size=4, pool_tokens=None),
        scheduler=SchedulerPlan(
            max_batch_tokens=64, max_running=8, watchdog_seconds=watchdog_seconds
        ),
    )


class Frontend:
    def __init__(self, plan):
        self.link = Supervisor(plan, RANK)
        self.progress, self.failures = asyncio.Queue(), asyncio.Queue()

    async def __aenter__(self):
        self.ready = await self.start()
        (self.rank,) = ranks()
        return self

    async def __aexit__(self, *_):
        await self.link.close()

    async def start(self):
        return await self.link.start(self.progress.put_nowait, self.failures.put_nowait)

    async def generate(self, request):
        self.link.send(request)
        tokens = []
        while True:
            for output in (await self.progress.get()).outputs:
                tokens += output.tokens
                if output.finish:
                    return tokens


def ranks(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if is_running(child) and RANK in child.cmdline()]


def run(coroutine, runner=uvloop.run):
    runner(asyncio.wait_for(coroutine, PATIENCE))
    assert not ranks()


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run])
def test_a_rank_serves_from_another_folder_and_thread(tmp_path, monkeypatch, runner):
    (tmp_path / "framework").mkdir()
    (tmp_path / "framework" / "__init__.py").write_text("raise ImportError('not ours')")
    monkeypatch.chdir(tmp_path)
    long_folder = tmp_path / ("x" * 120)  # too long for a socket's address
    long_folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_folder))

    async def scenario():
        async with Frontend(make_plan(tmp_path)) as frontend:
            assert frontend.link.healthy and frontend.ready.pool_tokens == 4096
            assert os.getsid(frontend.rank.pid) != os.getsid(0)  # out of reach of Ctrl-C
            assert not Path(frontend.rank.cmdline()[-1]).exists()
            for number in range(20):
                request = Submit(id=number, prompt=[number, 5], max_tokens=9)
                assert await frontend.generate(request) == expected(request).tokens
            assert (await frontend.link.ask(FlushCache())).error is None
            assert (await frontend.link.ask(StopProfile())).error == "no profile is running"
        assert not frontend.link.healthy and frontend.failures.empty()

    with ThreadPoolExecutor() as threads:
        threads.submit(run, scenario(), runner).result()


@pytest.mark.parametrize("behaviour", ["loads for ever", "freezes while it waits"])
def test_f35_a_stuck_start_ends_and_names_the_rank(tmp_path, behaviour):
    async def scenario():
        with pytest.raises(PartitaError, match=r"rank 0 made no progress for .* while starting"):
            await Frontend(make_plan(tmp_path, behaviour, watchdog_seconds=1.0)).start()

    run(scenario())


@pytest.mark.parametrize("behaviour", ["loads slowly", "waits for a peer"])
def test_f35_a_slow_start_goes_on(tmp_path, behaviour):
    async def scenario():
        async with Frontend(make_plan(tmp_path, behaviour, watchdog_seconds=2.0)) as frontend:
            assert frontend.link.healthy

    run(scenario())


@pytest.mark.parametrize(
    ("behaviour", "kind", "message", "traceback"),
    [
        ("refuses", ConfigError, "memory_fraction=0.01 leaves no room", False),
        ("has a bug", PartitaError, "KeyError: 'lm_head'", True),
        ("exits", PartitaError, "rank 0 exited with status 3", False),
    ],
)
def test_a_failed_start_raises_its_cause(tmp_path, capfd, behaviour, kind, message, traceback):
    async def scenario():
        frontend = Frontend(make_plan(tmp_path, behaviour))
        with pytest.raises(PartitaError) as raised:
            await frontend.start()
        assert (raised.type, str(raised.value)) == (kind, message)
        assert frontend.failures.empty()

    run(scenario())
    assert ("Traceback" in capfd.readouterr().err) == traceback


@pytest.mark.parametrize(
    ("sent", "cause"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "no progress")]
)
def test_f20_a_dead_or_frozen_rank_is_reported_once(tmp_path, sent, cause):
    async def scenario():
        watchdog_seconds = 1.5 if sent == signal.SIGSTOP else 600
        async with Frontend(make_plan(tmp_path, watchdog_seconds=watchdog_seconds)) as frontend:
            frontend.link.send(Submit(id=0, prompt=[1], max_tokens=4000))
            await frontend.progress.get()
            frontend.rank.send_signal(sent)
            assert cause in await frontend.failures.get()
            assert not frontend.link.healthy
            assert cause in (await frontend.link.ask(Pause())).error
            frontend.link.send(Submit(id=1, prompt=[1], max_tokens=1))
        await asyncio.sleep(0.2)
        assert frontend.failures.empty()

    run(scenario())


def test_f20_a_failed_step_is_reported_and_answers_open_controls(tmp_path):
    async def scenario():
        async with Frontend(make_plan(tmp_path, "fails a step")) as frontend:
            frontend.link.send(Submit(id=0, prompt=[1], max_tokens=1))
            while (refusal := (await frontend.link.ask(Resume())).error) is None:
                pass
            assert "AssertionError" in refusal and refusal == await frontend.failures.get()

    run(scenario())


def test_the_watchdog_blames_no_idle_rank_for_a_held_up_server(tmp_path):
    async def scenario():
        async with Frontend(make_plan(tmp_path, watchdog_seconds=1.5)) as frontend:
            time.sleep(1.7)
            await asyncio.sleep(0.05)
            assert frontend.link.healthy

    run(scenario())


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_a_start_can_be_ended_while_the_rank_loads(tmp_path, how):
    async def scenario():
        frontend = Frontend(make_plan(tmp_path, "loads for ever"))
        starting = asyncio.create_task(frontend.start())
        while not (tmp_path / "building").exists():
            await asyncio.sleep(0.01)
        assert not frontend.link.healthy
        await frontend.link.close() if how == "close" else starting.cancel()
        with pytest.raises(PartitaError if how == "close" else asyncio.CancelledError):
            await starting

    run(scenario())


@pytest.mark.parametrize("moment", ["spawned", "loading", "serving"])
def test_f21_a_rank_dies_with_its_parent(tmp_path, moment):
    plan = make_plan(tmp_path, "works" if moment == "serving" else "loads for ever")
    command = [sys.executable, "-c", PARENT, msgspec.json.encode(plan).decode()]
    with subprocess.Popen(command, cwd=PACKAGE_ROOT, stdout=subprocess.PIPE) as parent:
        try:
            wait_for(lambda: ranks(parent.pid), PATIENCE)
            (rank,) = ranks(parent.pid)
            folder = Path(rank.cmdline()[-1])
            if moment == "loading":
                wait_for(lambda: (tmp_path / "building").exists() and not folder.exists(), PATIENCE)
            elif moment == "serving":
                assert parent.stdout.readline() == b"False\n"
        finally:
            parent.kill()
    try:
        wait_for(lambda: not is_running(rank), PATIENCE)
    finally:
        if is_running(rank):
            rank.kill()
    assert moment == "spawned" or not folder.exists()
