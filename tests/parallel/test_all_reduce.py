"""Choosing between our all-reduce and NCCL, and serving with ours."""

import re

import pytest
import torch

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner.planning import check
from tests.parallel.serving import GREEDY
from tests.support.engine import random_prompts, reference_logprobs, reference_model
from tests.support.server import Server

rank = pytest.importorskip("tests.parallel.all_reduce_rank")  # it needs Triton


def planned(overrides, nodes=1):
    return check(compose(f"model=qwen3_8b hardware=h100 {overrides}".split()), nodes=nodes).plan


@pytest.mark.parametrize(
    ("overrides", "nodes", "cause"),
    [
        ("tp=16", 1, "at most 8 ranks"),
        ("tp=8", 2, "on one node"),
        ("tp=2 deterministic=true", 1, "deterministic=true"),
    ],
)
def test_where_ours_cannot_run_auto_is_nccl_and_triton_is_refused(overrides, nodes, cause):
    plan = planned(overrides, nodes)
    assert plan.parallel.all_reduce == "nccl" and cause in plan.reasons["parallel.all_reduce"]
    with pytest.raises(ConfigError, match=f"parallel.all_reduce=triton .*{cause}"):
        planned(f"{overrides} parallel.all_reduce=triton", nodes)


def test_a_stage_on_one_node_leaves_the_choice_to_its_ranks():
    assert planned("tp=8 pp=2", nodes=2).parallel.all_reduce == "auto"
    assert planned("tp=8 parallel.all_reduce=nccl").parallel.all_reduce == "nccl"
    assert planned("dp=2").parallel.all_reduce == "nccl"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_ranks_agree_on_the_choice_and_on_every_failure(checkpoints, tmp_path):
    """Then models run with ours: one whose branches have a gain, and one with offset norms."""
    families = ("granitemoe", "qwen3_5_text")
    log = rank.run_on_two_ranks(rank.on_the_cpu, tmp_path, *map(checkpoints, families))
    assert re.findall(r"All-reduce: (.*?)(?:\. Micro.*)?$", log, re.M)[:6] == [
        "triton up to 1 tokens, then nccl",
        "nccl for every step",
        "triton up to 5 tokens, then nccl",
        "nccl for every step, since rank 1 could not compile the kernel: division by zero",
        "nccl for every step, since rank 0 could not pass the check: "
        "its result for 1 tokens is not NCCL's",
        "nccl for every step, since rank 0 could not pass the check: "
        "a peer's rows did not arrive within 0.05 s",
    ]
    assert "1: 1.0, 2.0; 4: 3.0, 2.0; 5: 1.0, 2.0" in log


@pytest.mark.gpu
def test_two_processes_share_symmetric_memory_and_a_lost_peer_is_an_error(v3, tmp_path):
    log = rank.run_on_two_ranks(rank.on_the_gpu, tmp_path, v3)
    assert "a rank never joined the all-reduce" in log, log[-3000:]


@pytest.mark.gpu
def test_a_server_takes_ours_for_small_steps_and_nccl_for_large(v3):
    settings = ("device=cuda", "dtype=float32", "tp=2", "parallel.share_device=true")
    small = ("cache.pool_tokens=2048", "scheduler.max_batch_tokens=192", "scheduler.max_running=2")
    prompts = random_prompts(3, 170)
    body = {"max_tokens": 6, "logprobs": 0, "return_token_ids": True} | GREEDY
    with Server(f"model.path={v3}", *settings, *small, "parallel.all_reduce=triton") as server:
        model = reference_model(v3)
        server.ready()
        assert re.search(r"All-reduce: triton up to \d+ tokens", server.log), server.log[-3000:]
        choices = [server.complete(prompt, **body) for prompt in prompts]
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens, found = choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])
        rows = reference_logprobs(model, prompt + tokens[:-1])[len(prompt) - 1 :]
        assert tokens == rows.argmax(-1).tolist()
        torch.testing.assert_close(found, rows.amax(-1), atol=1e-3, rtol=0)
