"""DeepSeek V4's kernels against their references, on sizes that no tile divides."""

import pytest
import torch

from partita_kernels.activation import fused as activation
from partita_kernels.activation import reference as activation_reference
from partita_kernels.activation_quant.reference import quantize
from partita_kernels.compressed_attention import fused, reference
from partita_kernels.compressed_attention.reference import Lines
from partita_kernels.indexer.reference import Lookup
from partita_kernels.moe import fused as moe
from partita_kernels.moe import reference as moe_reference
from partita_kernels.routing.reference import NO_EXPERT, Rule
from partita_kernels.softplus_routing import fused as routing
from partita_kernels.softplus_routing import reference as routing_reference
from partita_kernels.streams import fused as streams
from partita_kernels.streams import reference as streams_reference
from tests.kernels.test_sparse_kernels import integers, random_angles, scattered, skip_without_fp8
from tests.support.tensors import CODE_ERRORS, TOLERANCES, assert_close, random_matrix

DIM, PAIRS, PAGE, LENGTH = 40, 6, 16, 300
EXACT = TOLERANCES[torch.float32]


def random_lines(rows, positions, width, dtype, ratio=1):
    """Whatever no token may read is NaN."""
    table = scattered(3, LENGTH, PAGE)
    cache = torch.full((table.numel() + 1, 1, -(-PAGE // ratio), width), torch.nan, dtype=dtype)
    lines = Lines(cache, Lookup(rows, positions, table, PAGE), ratio)
    for row, position in zip(rows, positions.tolist(), strict=True):
        places = reference.line_numbers(lines, row, torch.arange((position + 1) // ratio))
        cache.view(-1, width)[places] = torch.randn(len(places), width).to(dtype)
    return lines


@pytest.mark.parametrize("how", [{"eps": 0.1}, {"back": True, "groups": 3}])
def test_heads_are_rotated(device, dtype, how):
    inputs = torch.randn(5, 6, DIM).to(dtype), random_angles(5, PAIRS)
    found = fused.rotate_heads(*inputs, **how)
    assert_close(found, reference.rotate_heads(*inputs, **how), TOLERANCES[dtype])
    assert found[:, -1].is_contiguous()


def test_rows_are_stored(device, dtype):
    x, angles = torch.randn(5, 3 * DIM).to(dtype)[:, DIM : 2 * DIM], random_angles(5, PAIRS)
    slots, norm = torch.randperm(3 * PAGE)[:10], torch.randn(DIM).to(dtype)
    caches = torch.ones(2, 3, 1, PAGE, DIM, dtype=dtype)
    for kernels, cache in zip((fused, reference), caches, strict=True):
        kernels.norm_rope_and_store(x, angles, slots[:5].clone(), cache, norm=norm, eps=0.1)
        kernels.copy_and_store(x, slots[5:].clone(), cache)
    assert_close(*caches.flatten(1, 3), TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("ratio", "series", "normed"), [(4, 2, True), (128, 1, True), (4, 1, False)]
)
def test_only_complete_groups_are_compressed(device, dtype, ratio, series, normed):
    rows, positions = integers(0, 1, 2, 2, 1), integers(ratio - 1, 255, 127, 130, 0)
    inputs = random_lines(rows, positions, 2 * series * DIM, dtype)
    entries = random_lines(rows, positions, DIM, dtype, ratio)
    norm = torch.randn(DIM).to(dtype) if normed else None
    weights = torch.randn(ratio, series * DIM), norm, torch.rand(PAIRS)
    caches = torch.ones(2, *entries.cache.shape, dtype=dtype)
    for kernels, cache in zip((fused, reference), caches, strict=True):
        kernels.compress(inputs, entries._replace(cache=cache), *weights, 0.1)
    assert (caches[0] != 1).any(-1).sum() == 3
    assert_close(*caches.flatten(1, 3), TOLERANCES[dtype])


@pytest.mark.parametrize(("ratio", "top_k", "heads"), [(0, 0, 3), (4, 37, 35), (32, 0, 5)])
def test_attention_reads_its_window_its_entries_and_its_sink(device, dtype, ratio, top_k, heads):
    rows, positions = integers(0, 1, 2, 2), integers(0, LENGTH - 1, 30, 31)
    entries = random_lines(rows, positions, DIM, dtype, ratio) if ratio else None
    chosen = None
    if top_k:
        chosen = torch.arange(top_k).int().repeat(4, 1)
        chosen[1] = torch.randperm(LENGTH // ratio)[:top_k]
    queries, sinks = torch.randn(4, heads, DIM).to(dtype), torch.randn(heads) + 2
    inputs = queries, random_lines(rows, positions, DIM, dtype), entries, chosen, sinks
    found, expected = (k.attend(*inputs, window=45, scale=0.3) for k in (fused, reference))
    assert_close(found, expected, TOLERANCES[dtype])


def test_attention_reads_its_chosen_groups_and_its_unfinished_one(device, dtype):
    rows, positions = integers(0, 1, 2, 2), integers(0, LENGTH - 2, 30, 31)
    chosen = torch.arange(11).int().repeat(4, 1)
    chosen[1] = torch.randperm(LENGTH // 4 - 1)[:11]
    inputs = torch.randn(4, 19, DIM).to(dtype), random_lines(rows, positions, DIM, dtype), chosen
    found, expected = (k.attend_groups(*inputs, group=4, scale=0.3) for k in (fused, reference))
    assert_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("count", "hidden", "rounds", "magnitude"),
    [(4, 1100, 20, 0), (3, 72, 2, 0), (4, 72, 0, 0), (3, 1100, 0, 1.5)],
)
def test_streams_are_read_and_written(device, dtype, count, hidden, rounds, magnitude):
    tokens, writes = 3 if hidden > 1000 else 18, bool(rounds or magnitude)
    logits = count * (count + 2 if rounds else 1 + writes)
    x = torch.randn(tokens, count, hidden).to(dtype)
    weights = torch.randn(logits, count * hidden) / hidden**0.5, torch.randn(logits), torch.rand(3)
    mixing = streams_reference.Mixing(norm_eps=0.1, eps=0.01, rounds=rounds, magnitude=magnitude)
    found, expected = (k.read(x, *weights, mixing) for k in (streams, streams_reference))
    assert_close(found[0], expected[0], TOLERANCES[dtype])
    assert len(found) == len(expected) == 1 + writes
    if writes:
        assert_close(found[1], expected[1], EXACT)
        inputs = x, torch.randn(tokens, 3, hidden), expected[1]
        assert_close(streams.write(*inputs), streams_reference.write(*inputs), TOLERANCES[dtype])


@pytest.mark.parametrize("hashed", [False, True])
def test_routing(device, hashed):
    rule, partials = Rule(experts=11, top_k=3, scale=1.5, shared=1), 4 * torch.randn(7, 2, 11)
    partials[0] -= 12  # where adding one would lose the score
    partials[6] = torch.nan
    bias, how = torch.randn(11), {}
    if hashed:
        table = routing_reference.pack_table(torch.randint(4, (9, 3)), 11)
        bias, how = None, {"table": table, "tokens": integers(8, 0, 3, 3, 5, 1, 2)}
    ids = torch.empty(2, 7, 4, dtype=torch.int32)
    found, expected = (
        kernels.route(partials, bias, integers(5), rule, own, **how)
        for kernels, own in zip((routing, routing_reference), ids, strict=True)
    )
    assert torch.equal(*ids) and (ids[0, 5:] == NO_EXPERT).all()
    assert_close(found[:5], expected[:5], EXACT)


def test_a_table_that_repeats_an_expert_counts_it_again():
    packed = routing_reference.pack_table(torch.tensor([[2, 0, 2, 2], [3, 1, 0, 2]]), 4)
    experts, counts = packed % 2**16, packed // 2**16
    assert experts.tolist() == [[2, 0, 1, 3], [3, 1, 0, 2]]
    assert counts.tolist() == [[3, 1, 0, 0], [1, 1, 1, 1]]


def test_the_activation_is_clamped(device, dtype):
    x = (12 * torch.randn(9, 2 * 530)).to(dtype)
    found, expected = (each.gated(x, "clamped_silu") for each in (activation, activation_reference))
    assert_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("tokens", "encoding", "width"), [(1, "plain", 40), (13, "plain", 40), (9, "fp8_group", 128)]
)
def test_clamped_experts(device, tokens, encoding, width):
    if encoding != "plain":
        skip_without_fp8(device)
    gate_up = random_matrix(encoding, torch.float32, [width, width], 144, (3,))
    down = random_matrix(encoding, torch.float32, [144], width, (3,))
    ids = torch.rand(tokens, 3).argsort(1)[:, :2].int().contiguous()
    ids[-1, 0] = NO_EXPERT
    inputs = (
        quantize(9 * torch.randn(tokens, 144), encoding),
        ids,
        torch.rand(tokens, 2),
        gate_up,
        down,
    )
    found, expected = (
        backend.run_experts(*inputs, "clamped_silu", True).sum(1)
        for backend in (moe, moe_reference)
    )
    # The two sides may round a few values to different codes.
    assert_close(found, expected, EXACT + CODE_ERRORS[encoding])
