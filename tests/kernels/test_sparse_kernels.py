"""The indexer, and attention over its choice, on sizes that no tile divides."""

import numpy as np
import pytest
import torch

from partita_kernels.attention import sparse, sparse_reference, tiling
from partita_kernels.attention.interface import AttentionShape, Sequences, SoftmaxParams, StepShape
from partita_kernels.indexer import fused, reference
from partita_kernels.indexer.check import share_missed
from partita_kernels.indexer.reference import Lookup
from tests.support.tensors import TOLERANCES, assert_close

FP8 = torch.float8_e4m3fn


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_angles(tokens, pairs):
    turns = 6 * torch.rand(tokens, pairs)
    return torch.stack((turns.cos(), turns.sin()), 1)


def scattered(requests, length, page):
    """A page table whose pages lie anywhere. Page 0 is no one's."""
    blocks = length // page + 1
    return 1 + torch.randperm(requests * blocks).int().view(requests, blocks)


def skip_without_fp8(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(
    ("dim", "pairs", "interleaved", "fp8"), [(40, 6, False, False), (72, 10, True, True)]
)
def test_keys_are_normed_rotated_and_stored(device, dtype, dim, pairs, interleaved, fp8):
    if fp8:
        skip_without_fp8(device)
    keys, slots = (3 + torch.randn(5, dim)).to(dtype), torch.tensor([19, 0, 7, 8, 30])
    how = {"norm": (torch.randn(dim), torch.randn(dim)), "eps": 0.1, "interleaved": interleaved}
    found, expected = (torch.ones(4, 1, 8, dim).to(FP8 if fp8 else dtype) for _ in range(2))
    inputs = keys, random_angles(5, pairs), slots
    fused.norm_rope_and_store(*inputs, found, **how)
    reference.norm_rope_and_store(*inputs, expected, **how)
    lines = (cache.float().view(-1, dim) for cache in (found, expected))
    assert_close(*lines, 0.04 if fp8 else TOLERANCES[dtype])


def small(*shape):
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize(("interleaved", "fp8"), [(False, False), (True, True)])
def test_the_choice_is_exact_among_many_ties(device, dtype, monkeypatch, interleaved, fp8):
    """Small whole numbers and quarter turns, so that no sum is rounded."""
    if fp8:
        skip_without_fp8(device)
    monkeypatch.setattr(fused, "SPLIT_TOKENS", 3)
    monkeypatch.setattr(fused, "SPLITS", 3)
    monkeypatch.setattr(fused, "PROGRAMS", 5)
    monkeypatch.setattr(fused, "few_rows", lambda tokens: interleaved)  # both ways to merge
    # Split, in several rounds; split with a short last part; just long enough; and not split.
    positions = integers(1300, 260, 37, 900, 36, 0, 38)
    lookup = Lookup(integers(0, 1, 1, 0, 1, 1, 0), positions, scattered(2, 1300, 16), 16)
    cache = small(1 + lookup.pages.numel(), 1, 16, 24).to(FP8 if fp8 else dtype)
    angles = random_angles(7, 4).round()
    inputs = small(7, 5, 24).to(dtype), small(7, 2, 5), angles, cache, lookup
    inputs[1][3] = -inputs[1][3].abs()  # its best scores are zeros, of either sign
    found = fused.choose(*inputs, top_k=37, interleaved=interleaved)
    assert torch.equal(found, reference.choose(*inputs, top_k=37, interleaved=interleaved))
    assert torch.equal(fused.slots_of(found, lookup), reference.slots_of(found, lookup))


@pytest.mark.parametrize("programs", [5, 200], ids=["shared merge", "whole merge"])
def test_the_choice_is_exact_when_splits_are_shorter_than_top_k(
    device, dtype, monkeypatch, programs
):
    """Up to 2,048 entries, the merge holds half as many. At 2,700, all but the last split drop."""
    monkeypatch.setattr(fused, "PROGRAMS", programs)
    positions = integers(150, 700, 2047, 2048, 2700, 149, 0, 3, 9)
    lookup = Lookup(integers(0, 1, 0, 1, 0, 1, 1, 1, 1), positions, scattered(2, 2700, 16), 16)
    cache = small(1 + lookup.pages.numel(), 1, 16, 24).to(dtype)
    inputs = small(9, 5, 24).to(dtype), small(9, 2, 5), random_angles(9, 4).round(), cache, lookup
    found, expected = (
        kernels.choose(*inputs, top_k=150, interleaved=False) for kernels in (fused, reference)
    )
    assert torch.equal(found, expected)


def test_scores_of_nan_still_give_real_and_distinct_positions(device, dtype):
    lookup = Lookup(integers(0), integers(200), scattered(1, 200, 16), 16)
    cache = torch.randn(14, 1, 16, 24, dtype=dtype)
    queries, weights = torch.randn(1, 5, 24, dtype=dtype), torch.full((1, 1, 5), torch.nan)
    inputs = queries, weights, random_angles(1, 4), cache, lookup
    (found,) = fused.choose(*inputs, top_k=9, interleaved=False)
    assert (found.diff() > 0).all() and found[0] >= 0 and found[-1] <= 200


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tokens", "heads"), [(8, 64), (300, 32)])
def test_the_choice_at_the_published_sizes(where, tokens, heads):
    with torch.device(where):
        positions = torch.randint(0, 40_000, (tokens,), dtype=torch.int32)
        positions[[0, 1, -1]] = integers(130_001, 2048, 130_000)
        lookup = Lookup(torch.arange(tokens).int() % 2, positions, scattered(2, 130_001, 64), 64)
        cache = torch.randn(1 + lookup.pages.numel(), 1, 64, 128, dtype=torch.bfloat16)
        queries = torch.randn(tokens, heads, 128, dtype=torch.bfloat16)
        inputs = queries, torch.randn(tokens, 2, heads), random_angles(tokens, 32), cache, lookup
    found, again, expected = (
        kernels.choose(*inputs, top_k=2048, interleaved=False)
        for kernels in (fused, fused, reference)
    )
    assert share_missed(found, expected) < 0.005 and torch.equal(found, again)


@pytest.mark.parametrize(
    ("backend", "tokens", "mixed"),
    [
        (sparse.Backend, 4, False),
        (sparse.Backend, 32, True),
        (sparse.Backend, 640, True),
        (sparse.InvariantBackend, 32, True),
    ],
)
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
@pytest.mark.parametrize(("heads", "latent", "rope"), [(5, 40, 12), (16, 512, 64)])
def test_attention_reads_only_the_chosen_keys(
    device, dtype, backend, tokens, mixed, sinks, heads, latent, rope
):
    if latent > 40 and device.type == "cpu":
        pytest.skip("too slow to interpret")
    top_k, plain_dim, value_dim = 70, 24, 20
    # Three decodes, a prefill that passes top_k, and a fresh one.
    starts, counts = np.array([500, 3, 69, 66, 0]), np.array([1, 1, 1, 7, 14])
    starts, counts = (starts, counts) if mixed else (starts[:3], counts[:3])
    firsts, live = counts.cumsum() - counts, int(counts.sum())
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = torch.zeros(tokens, dtype=torch.int32)
    positions[:live] = torch.as_tensor((starts - firsts)[owners] + np.arange(live))
    lines, slots = torch.randperm(2560).view(5, -1), torch.zeros(tokens, top_k, dtype=torch.int32)
    for token, (owner, position) in enumerate(zip(owners, positions.tolist(), strict=False)):
        places = torch.randperm(position + 1)[:top_k].sort().values
        slots[token] = lines[owner, position]
        slots[token, : len(places)] = lines[owner, places]
    cache = torch.full((2560, latent + rope), torch.nan, dtype=dtype)
    cache[slots.flatten()] = torch.randn(slots.numel(), latent + rope, dtype=dtype)
    inputs = (
        torch.randn(tokens, heads, plain_dim, dtype=dtype),
        torch.randn(tokens, heads, rope, dtype=dtype),
        None,
        cache.view(-1, 1, 16, latent + rope),
        torch.randn(heads, plain_dim + value_dim, latent, dtype=dtype) * latent**-0.5,
        SoftmaxParams(0.2, sinks=4 + torch.randn(heads) if sinks else None),
    )
    sizes = {"heads": heads, "kv_heads": 1, "head_dim": latent, "rope_dim": rope, "top_k": top_k}
    shape = AttentionShape(**sizes, latent=True, page_size=16, max_sequences=8, dtype=dtype)
    step, ours = StepShape(tokens, mixed), backend(shape)
    words = np.full(ours.words(step), 12345, np.int32)
    bounds = starts + 80 * (np.arange(len(starts)) < 3)  # as under speculation
    ours.plan(step, Sequences(np.arange(len(starts)), bounds, counts, firsts, 3), words)
    found, expected = (
        each.bind(step, torch.as_tensor(words), positions, slots).attend_latent(*inputs)[:live]
        for each in (ours, sparse_reference.Backend(shape))
    )
    assert_close(found, expected, 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("heads", [16, 128])
def test_invariant_attention_has_one_tile_for_every_step(monkeypatch, heads, pipelined):
    monkeypatch.setattr(tiling, "_pipelines_latents", lambda _: pipelined)
    sizes = {"heads": heads, "kv_heads": 1, "head_dim": 512, "page_size": 64, "top_k": 2048}
    shape = AttentionShape(**sizes, latent=True, max_sequences=8, dtype=torch.bfloat16)
    steps = [StepShape(tokens, mixed) for tokens in (1, 4, 9, 600, 4096) for mixed in (False, True)]
    assert len({sparse.InvariantBackend(shape)._layout(step).narrow for step in steps}) == 1
