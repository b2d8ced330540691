"""Updates and sleep over several ranks, and on a GPU with graphs."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from tests.support.server import PATIENCE, ROOT, Server
from tests.training.support import (
    DISK,
    DISTRIBUTED,
    SLEEP,
    TENSOR,
    WAKE,
    announcement,
    as_body,
    assert_fails,
    assert_serves,
    broadcast,
    in_buckets,
    join,
    request,
    retrained,
    tensors_in,
)

SMALL = ("cache.pool_tokens=2048", "scheduler.max_batch_tokens=64", "scheduler.max_running=4")
ON_GPU = ("device=cuda", "dtype=float32")


def serves(server, folder):
    for replica in range(server.get("/server_info").json["dp_size"]):
        assert_serves(server, folder, data_parallel_rank=replica)


def rebalance(server, busy):
    before = server.get("/expert_counts").json
    counts = [[1 + 50 * (e in busy) + e for e in range(len(row))] for row in before["counts"]]
    server.ok("/rebalance_experts", {"counts": counts})
    assert server.get("/expert_counts").json["placement"] != before["placement"]


def every_kind(server, old, new, ranks, backend="gloo", moves=False):
    serves(server, old)
    group, device = join(server, ranks, backend), "cuda" if backend == "nccl" else "cpu"
    for bucket in in_buckets(tensors_in(new), 3):
        broadcast(server, group, {name: tensor.to(device) for name, tensor in bucket.items()})
    if moves:
        rebalance(server, (0, 1))
    serves(server, new)
    for bucket in in_buckets(tensors_in(old), 2):
        server.ok(TENSOR, as_body(bucket))
    serves(server, old)
    server.ok(DISK, {"model_path": str(new)})
    server.ok(SLEEP)
    if moves:
        assert_fails(server.post("/rebalance_experts"), "asleep")
    server.ok(WAKE)
    if moves:
        rebalance(server, (5, 14))
    serves(server, new)
    return group


@pytest.mark.parametrize(
    "mode",
    [
        "tp=2 parallel=expert parallel.redundant_experts=2",
        *(
            pytest.param(mode, marks=pytest.mark.slow)
            for mode in ("tp=2 parallel=tensor", "tp=2 parallel=dp_attention", "pp=2", "dp=2")
        ),
    ],
)
def test_two_ranks(mode, checkpoints, tmp_path):
    old = checkpoints("deepseek_v3")
    new = retrained(old, tmp_path / "new")
    with Server(f"model.path={old}", *SMALL, *mode.split()) as server:
        every_kind(server.ready(), old, new, 2, moves="expert" in mode or "attention" in mode)


@pytest.mark.slow
def test_quantised_experts_move_between_ranks_unchanged(checkpoints, tmp_path):
    def logprobs():
        server.ok("/flush_cache")
        scored = server.ok("/generate", request(count=0, logprob_start_len=0))["meta_info"]
        return [entry[0] for entry in scored["input_token_logprobs"][1:]]

    old = checkpoints("qwen3_moe")
    with Server(f"model.path={old}", "tp=2", "parallel=expert", "quant=nvfp4", *SMALL) as server:
        new = tensors_in(retrained(old, tmp_path / "new"))
        server.ready().ok(TENSOR, as_body(new))
        expected = logprobs()
        rebalance(server, (0, 2))
        assert logprobs() == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_trainer_that_is_absent_or_dies(checkpoints):
    old = checkpoints("llama")
    with Server(f"model.path={old}", "dp=2") as server, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and nobody listens
        place = {"master_address": "127.0.0.1", "master_port": unused.getsockname()[1]}
        body = place | {"rank_offset": 1, "world_size": 3, "backend": "gloo", "timeout": 1}
        assert_fails(server.ready().post("/init_weights_update_group", body), "could not join")
        serves(server, old)
        code = (
            "import os, sys; from examples.trainer import Server; "
            "Server(sys.argv[1]).join('gloo'); os._exit(0)"
        )
        url = f"http://127.0.0.1:{server.port}"
        subprocess.run([sys.executable, "-c", code, url], cwd=ROOT, check=True, timeout=PATIENCE)
        body = announcement(tensors_in(old), group_name="trainer")
        assert_fails(server.post(DISTRIBUTED, body), "failed midway")
        server.ok(DISK, {"model_path": str(old)})
        serves(server, old)


@pytest.mark.slow
def test_the_watchdog_lets_a_slow_trainer_be(checkpoints, tmp_path):
    old = checkpoints("llama")
    with Server(f"model.path={old}", "scheduler.watchdog_seconds=1") as server:
        group = join(server.ready(), timeout=12)  # beyond even the patience for slow operations
        body = {"names": ["model.norm.weight"], "dtypes": ["float32"], "shapes": [[128]]}
        assert_fails(server.post(DISTRIBUTED, body), "failed midway")
        group.abort()
        server.ok(DISK, {"model_path": str(old)})
        serves(server, old)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["tp=1", "tp=2 parallel=expert parallel.share_device=true"])
def test_graphs_and_nccl(mode, checkpoints, tmp_path, monkeypatch):
    old, ranks = checkpoints("deepseek_v3"), int(mode[3])
    new = retrained(old, tmp_path / "new")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with Server(f"model.path={old}", *ON_GPU, *SMALL, *mode.split()) as server:
        assert int(re.search(r"(\d+) graphs", server.ready().log)[1])
        monkeypatch.setenv("NCCL_HOSTID", "trainer")  # or NCCL refuses two ranks on one GPU
        group = every_kind(server, old, new, ranks, "nccl", moves=ranks > 1)
        server.ok("/destroy_weights_update_group")
        group.abort()


@pytest.mark.gpu
def test_f17_with_graphs_quantised_weights_and_the_host_tier(checkpoints, tmp_path):
    def output(server):
        meta = server.ok("/generate", request())["meta_info"]
        return meta["cached_tokens"], meta["output_token_logprobs"]

    old = checkpoints("qwen3_moe")
    new = retrained(old, tmp_path / "new")
    common = ("device=cuda", "quant=fp8_block", "cache=hierarchical", "cache.host_gb=0.1", *SMALL)
    with (
        Server(f"model.path={old}", *common) as server,
        Server(f"model.path={new}", *common) as fresh,
    ):
        before, expected = output(server.ready()), output(fresh.ready())
        server.ok("/generate", request([7] * 2030, 1))
        for bucket in in_buckets(tensors_in(new), 3):
            server.ok(TENSOR, as_body(bucket))
        assert output(server) == expected != before
        server.ok(SLEEP)
        server.ok(WAKE)
        assert output(server) == expected


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it takes the whole GPU; use -n 0")
def test_waking_is_refused_while_the_memory_is_taken(checkpoints):
    old, pool = checkpoints("llama"), "cache.pool_tokens=4000000"  # 4 GB
    with Server(f"model.path={old}", *ON_GPU, *SMALL[1:], pool) as server:
        serves(server.ready(), old)
        free = torch.cuda.mem_get_info()[0]
        server.ok(SLEEP)
        assert torch.cuda.mem_get_info()[0] - free > 4e9
        taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**31, dtype=torch.uint8, device="cuda")
        assert_fails(server.post(WAKE), "stays asleep")
        assert_fails(server.post("/generate", request()), "asleep", 503)
        del taken
        torch.cuda.empty_cache()
        server.ok(WAKE)
        serves(server, old)
