"""Ranks over plain buffers in one process. tests/parallel/test_all_reduce.py has real ones."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from framework.processes import import_path
from framework.runner.graphs import Graphs
from partita_kernels.activation_quant.reference import dequantize
from partita_kernels.all_reduce import fused
from partita_kernels.all_reduce.fused import FusedAllReduce, inbox_shape
from partita_kernels.launch import load_kernels, precompiling
from partita_kernels.norm import reference
from tests.parallel.all_reduce_rank import host_timer
from tests.support.tensors import TOLERANCES, assert_close, assert_no_worse


@pytest.fixture
def timer(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(fused, "globaltimer", host_timer)


def connect(ranks, tokens, width, dtype, seconds=0.0):
    inboxes = [torch.empty(inbox_shape(ranks, tokens, width), dtype=dtype) for _ in range(ranks)]
    return [FusedAllReduce.over(inboxes, rank, seconds) for rank in range(ranks)]


def in_turn(ends, call):
    """With no rank beside it, each first sends in a call that gives up, and leaves no trace."""
    for end in ends:
        call(replace(end, slots=end.slots.clone()))
    return [call(end) for end in ends]


def summed(partials, dtype):
    """[ranks, tokens, partials, width] to float32 [tokens, width], added in order."""
    return sum(sum(own.float().unbind(1)).to(dtype).float() for own in partials)


@pytest.mark.parametrize(
    ("ranks", "width", "encoding"), [(2, 1100, "plain"), (3, 576, "fp8_group"), (8, 72, "int8")]
)
def test_the_boundary_is_that_of_one_rank_with_all_partials(timer, dtype, ranks, width, encoding):
    ends, weight = connect(ranks, 3, width, dtype), torch.randn(width).to(dtype)
    how = {"gain": 0.7, "offset": 1.0, "encoding": encoding, "keep_plain": True}
    how["scalar"] = torch.tensor([0.5], dtype=dtype)
    for tokens in (2, 1, 3, 1):  # the tokens' slots part ways, and the first comes round again
        partials, residual = torch.randn(ranks, tokens, 3, width), torch.randn(tokens, width)

        def call(end, partials=partials, residual=residual):
            stream = residual.to(dtype)
            return stream, *end.add_norm(partials[end.rank], stream, weight, 0.1, **how)

        first, *others = in_turn(ends, call)
        for other in others:
            for ours, theirs in zip(first, other, strict=True):
                assert ours is None or torch.equal(ours.float(), theirs.float())
        stream = residual.to(dtype)
        expected = reference.add_norm(summed(partials, dtype)[:, None], stream, weight, 0.1, **how)
        assert_close(first[0], stream, TOLERANCES[dtype])
        assert_close(first[1], expected.plain, TOLERANCES[dtype])
        if encoding != "plain":
            found, rival = dequantize(*first[2:]), dequantize(*expected[1:])
            assert_no_worse(found, rival, expected.plain, TOLERANCES[dtype])
    assert not any(end.timed_out() for end in ends)


def test_no_value_is_taken_for_a_missing_row(timer):
    """Padding holds anything, and a model may overflow."""
    ends, partials = connect(3, 2, 40, torch.float32), torch.randn(3, 2, 1, 40)
    partials[0, 1, 0, 0] = torch.nan
    partials[:2, 1, 0, 1] = torch.tensor([torch.inf, -torch.inf])
    partials[:, 1, 0, 2] = torch.tensor([-3e38, -3e38, torch.inf])
    expected = summed(partials, torch.float32)
    expected[1, :3] = torch.inf
    for found in in_turn(ends, lambda end: end.sum(partials[end.rank])):
        assert torch.equal(found, expected)
    assert not any(end.timed_out() for end in ends)


def test_rows_that_come_too_late_are_never_used(timer, dtype):
    (early, late), partials = connect(2, 1, 40, dtype, 0.01), torch.ones(1, 1, 40, dtype=dtype)
    assert early.sum(partials).isnan().all() and early.timed_out()
    assert (late.sum(partials) == 2).all()
    assert early.sum(partials).isnan().all() and early.timed_out()


def replay_out_of_step(streams, width=7168, replays=300, cases=13):
    """Each rank has a stream and a graph. The host launches only kernels, which are loaded, so
    nothing makes it wait for a rank that waits for another."""
    ranks, dtype = len(streams), torch.bfloat16
    sizes = [1, 1, 3, 96 // ranks]  # those that wait leave SMs to the rest
    ends, weight = connect(ranks, sizes[-1], width, dtype, 3.0), torch.ones(width, dtype=dtype)
    table = torch.randn(cases, ranks, sum(sizes), 3, width, dtype=dtype)
    table[:, :, :, 2] = table[:, :1, :, 2].clone()  # two partials, and a residual that all share
    partials, residuals = table[0, :, :, :2].contiguous(), table[0, :, :, 2].contiguous()
    normed = torch.empty_like(residuals)
    history = torch.empty(ranks, replays, 2, sum(sizes), width, dtype=dtype)

    def step(rank):
        parts = (each[rank].split(sizes) for each in (partials, residuals, normed))
        for own, residual, out in zip(*parts, strict=True):
            if len(own) > 1:  # otherwise it launches early, and holds SMs while the last one waits
                torch.cuda._sleep(3000 * rank + 1)
            ends[rank].add_norm(own, residual, weight, 1e-6, out=out)

    def enqueue(rank, replay, run):
        torch.cuda._sleep(rng.choice([1, 1, 20_000, 2_000_000]))
        torch.mul(table[replay % cases, rank, :, :2], 1, out=partials[rank])
        torch.mul(table[replay % cases, rank, :, 2], 1, out=residuals[rank])
        run(step, rank)
        torch.mul(residuals[rank], 1, out=history[rank, replay, 0])
        torch.mul(normed[rank], 1, out=history[rank, replay, 1])

    rng, graphs = random.Random(0), [Graphs() for _ in ends]
    with precompiling() as kernels:
        enqueue(0, 0, graphs[0].run)
    load_kernels(kernels)
    torch.cuda.synchronize()
    for rank in range(ranks):
        with torch.cuda.stream(streams[rank]):
            graphs[rank].capture(step, rank)
    torch.cuda.synchronize()
    for replay in range(replays):
        for rank in rng.sample(range(ranks), ranks):
            with torch.cuda.stream(streams[rank]):
                enqueue(rank, replay, graphs[rank].run)
    torch.cuda.synchronize()

    stuck = [end.rank for end in ends if end.timed_out()]
    first_nan = history.isnan().flatten(2).any(2).int().argmax(1).tolist()
    assert not stuck, f"of {ranks} ranks, {stuck} gave up; first in replays {first_nan}"
    for rank in range(1, ranks):
        assert torch.equal(history[rank], history[0]), f"ranks 0 and {rank} of {ranks} differ"
    for replay in range(replays):
        given = table[replay % cases]
        residual = (given[0, :, 2] + summed(given[:, :, :2], dtype)).to(dtype)
        assert torch.equal(history[0, replay, 0], residual), f"{ranks} ranks, replay {replay}"
        assert_close(
            history[0, replay, 1], reference.rms_norm(residual, weight, 1e-6), TOLERANCES[dtype]
        )


@pytest.mark.gpu
def test_2_4_and_8_ranks_replay_out_of_step():
    """In a process of its own: by default, streams may share a queue and block each other."""
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "PYTHONPATH": import_path()}
    command = [sys.executable, "-P", __file__]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr[-3000:]


if __name__ == "__main__":
    all_streams = [torch.cuda.Stream() for _ in range(8)]
    with torch.device("cuda"):
        for count in (2, 4, 8):
            replay_out_of_step(all_streams[:count])
