"""Servers of several ranks, and a set of requests whose answers must not depend on the ranks."""

import os
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.engine import random_prompts
from tests.support.server import ENVIRONMENT, PROMISED_SECONDS, ROOT, Server, assert_gone

GREEDY = {"temperature": 0, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True}
# Small enough that prompts are chunked and requests are preempted.
TIGHT = ("cache.pool_tokens=1024", "scheduler.max_batch_tokens=64", "scheduler.max_running=12")


class Node(Server):
    """One torchrun agent on loopback. Its `worker` is the `run.py` that it started."""

    def __init__(self, index, port, overrides):
        self.key, self._log = None, tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
        ]
        command += [f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [str(ROOT / "run.py"), "device=cpu", "server.port=0", *overrides]
        self.process = psutil.Popen(
            command, env=os.environ | ENVIRONMENT, stdout=self._log, stderr=subprocess.STDOUT
        )

    def ready(self):
        self.port = int(self.wait_for_log(r"Listening on http://[\d.]+:(\d+)")[1])
        return super().ready()

    @property
    def worker(self):
        return self.process.children()[0]


def two_nodes(*overrides, second=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return Node(0, port, overrides), Node(1, port, [*overrides, *second])


def assert_f20(server, victim, fault, everyone):
    stream = server.send("/v1/completions", ENDLESS)
    stream.next_event()
    server.ok("/pause_generation", {"mode": "in_place"})  # so that the stream cannot end first
    victim.send_signal(fault)
    server.send("/continue_generation")
    assert "the engine failed" in stream.finish().events[-1]["error"]["message"]
    assert server.process.wait(PROMISED_SECONDS) == 1
    assert_gone(everyone)


def generate(server, prompts, count, sampling=(), **fields):
    """For each prompt, its exact results and its logprobs."""
    sampling = GREEDY | {"max_new_tokens": count} | dict(sampling)
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True} | fields
    results = []
    for reply in server.ok("/generate", body):
        meta = reply["meta_info"]
        scored = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        results.append(((reply["output_ids"], meta.get("routed_experts")), [s[0] for s in scored]))
    return results


def lone_grammar_and_abort(server, vocabulary=300):
    """F22's requests, one at a time, so that every other replica or stage is idle."""
    (prompt,) = random_prompts(9, vocabulary=vocabulary)
    results = generate(server, [prompt], 6)
    results += generate(server, [prompt], 8, {"regex": "[a-f]{3}[0-9]{2}", "ignore_eos": False})
    stream = server.send("/v1/completions", ENDLESS)
    stream.next_event()
    stream.drop()
    server.wait_until_idle()
    return results + generate(server, [prompt[::-1]], 4)


def everything(server, has_experts=True):
    results = lone_grammar_and_abort(server)
    prefix, *tails = random_prompts(80, 1, 5, 30, seed=1)
    prompts = [prefix + tail for tail in tails] + random_prompts(1, 2, 150, 17, 64, seed=2)
    results += generate(server, prompts, 10)
    sampled = {"temperature": 1, "top_p": 0.9, "sampling_seed": 11, "repetition_penalty": 1.3}
    results += generate(server, prompts[:4], 6, sampled | {"regex": "[a-z]{9}"})
    extras = {"logprob_start_len": 0, "return_routed_experts": has_experts}
    results += generate(server, random_prompts(100, 3, seed=3), 3, **extras)
    results += generate(server, random_prompts(*[236] * 4, seed=4), 40)  # more than the pool holds
    rows = [[(row * column % 7 - 3) / 3 for column in range(128)] for row in range(5)]
    results += generate(server, None, 3, input_embeds=[rows])
    pooled = server.ok("/v1/embeddings", {"input": prompts[5], "pooling": "mean"})
    return [*results, (None, pooled["data"][0]["embedding"])]


def assert_same(found, expected):
    assert [exact for exact, _ in found] == [exact for exact, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
