"""Qwen3.8-Flash-Next's kernels against their references, on sizes that no tile divides."""

import pytest
import torch

from partita_kernels.block_sparse import attention
from partita_kernels.block_sparse import reference as attention_reference
from partita_kernels.compressed_attention import fused as pooling
from partita_kernels.compressed_attention import reference as pooling_reference
from partita_kernels.ngram_table import fused, reference
from partita_kernels.ngram_table.reference import Hashes, History, Table
from partita_kernels.streams import fused as streams
from partita_kernels.streams import reference as streams_reference
from tests.kernels.test_block_sparse_kernels import cache_of, step
from tests.kernels.test_compressed_kernels import DIM, PAIRS, random_lines
from tests.kernels.test_sparse_kernels import FP8, integers
from tests.support.tensors import TOLERANCES, assert_close


@pytest.mark.parametrize("fp8", [False, True])
def test_ngrams_are_hashed_and_looked_up(device, dtype, fp8):
    """On a rank that holds rows 7 to 30 of each shard. Some hashes are negative."""
    tokens = torch.randint(2, 250_000, (2, 9), dtype=torch.int32)
    tokens[1, 4] = 1
    history = History(tokens, integers(0, 0, 0, 0, *[1] * 5), torch.arange(9).int())
    sizes = torch.tensor([11, 13, 17, 19, 23, 29])
    multipliers = torch.tensor([23_703_573_157_769, 20_109_073_645_365, -(2**40) - 1, 77])
    values, scales = torch.randn(3 * 24, DIM).to(dtype), None
    if fp8:  # every code but NaN's
        codes = torch.randint(0x7F, values.shape) + 0x80 * torch.randint(2, values.shape)
        values, scales = codes.byte().view(FP8), torch.rand(len(values), 1)
    hashes = Hashes(multipliers, sizes, sizes.cumsum(0) - sizes)
    inputs = history, hashes, Table(values, scales, 38, range(7, 31))
    found, expected = (k.look_up(*inputs, eos=1, dtype=dtype) for k in (fused, reference))
    assert torch.equal(found, expected) and 0.2 < (found == 0).float().mean() < 0.6


def test_ngrams_are_gated(device, dtype):
    x, projected = torch.randn(5, 3, 72).to(dtype), torch.randn(5, 4 * 72).to(dtype)
    projected[0, :72] = 0  # a score without a sign
    norms = tuple(0.3 * torch.randn(3, 3 * 72).to(dtype))
    results = (kernels.gate(x, projected, norms, 0.1) for kernels in (fused, reference))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("writes", [False, True])
def test_streams_are_normed_and_gated(device, dtype, writes):
    x, weight = torch.randn(5, 3, 1100).to(dtype), torch.randn(3300).to(dtype)
    partials, logits = 3 * torch.randn(5, 2, 31 + 3 * writes), torch.randn(5, 3300).to(dtype)
    found, expected = (
        (k.norm_streams(x, weight, 0.1), k.mix(x, logits), *k.activate(partials, x, 31))
        for k in (streams, streams_reference)
    )
    assert len(found) == 3 + writes
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, TOLERANCES[dtype])


def test_only_complete_groups_are_averaged(device, dtype):
    rows, positions = integers(0, 1, 2, 2, 1), integers(3, 255, 127, 130, 0)
    inputs, entries = (random_lines(rows, positions, DIM, dtype, ratio) for ratio in (1, 4))
    weights = torch.randn(DIM).to(dtype), torch.rand(PAIRS), 1.3, 0.1
    found, expected = torch.ones(2, *entries.cache.shape, dtype=dtype)
    pooling.average(inputs, entries._replace(cache=found), *weights)
    pooling_reference.average(inputs, entries._replace(cache=expected), *weights)
    assert (found != 1).any(-1).sum() == 3
    assert_close(found.flatten(0, 2), expected.flatten(0, 2), TOLERANCES[dtype])


@pytest.mark.parametrize("split_tokens", [0, 64])
def test_attention_reads_the_chosen_groups_and_its_own(device, dtype, monkeypatch, split_tokens):
    monkeypatch.setattr(attention, "SPLIT_TOKENS", split_tokens)
    lookup, top_k = step((0, 401, 4), (1, 1, 4), (2, 146, 2)), 37
    complete = (lookup.positions + 1) // 4
    chosen = torch.arange(top_k).minimum((complete[:, None] - 1).clamp_min(0)).int()
    chosen[:4] = torch.stack([torch.randperm(100)[:top_k] for _ in range(4)])
    caches = (cache_of(lookup, 2, DIM, dtype) for _ in range(2))
    inputs = torch.randn(len(chosen), 6, DIM).to(dtype), *caches, chosen, lookup
    found, expected = (
        k.attend_groups(*inputs, group=4, scale=0.3) for k in (attention, attention_reference)
    )
    assert_close(found, expected, TOLERANCES[dtype])
