import pytest
import torch
import torch.nn.functional as F

from partita_kernels.activation import fused as activation
from partita_kernels.activation import reference as activation_reference
from partita_kernels.activation_quant import fused as encoding_fused
from partita_kernels.activation_quant.reference import dequantize, quantize
from partita_kernels.embedding import fused as embedding
from partita_kernels.embedding import reference as embedding_reference
from partita_kernels.norm import fused as norm
from partita_kernels.norm import reference as norm_reference
from partita_kernels.rope import fused as rope
from partita_kernels.rope import reference as rope_reference
from tests.support.tensors import CODE_ERRORS, TOLERANCES, assert_close, assert_no_worse

ENCODINGS = ["int8", "fp8", "fp8_group"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("width", [48, 576])
def test_encode(dtype, encoding, width):
    x = (torch.randn(11, width) * torch.rand(11, 1) * 9).to(dtype)
    x[3] = 0
    found, expected = encoding_fused.quantize(x, encoding), quantize(x, encoding)
    assert_close(found.scales, expected.scales, 1e-6)
    assert_close(dequantize(found.codes, found.scales), x, CODE_ERRORS[encoding])
    differing = found.codes.view(torch.uint8) != expected.codes.view(torch.uint8)
    assert differing.float().mean() < 0.005  # ties, after a product in place of a division


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encoding_keeps_a_nan_in_its_own_row(dtype, encoding):
    x = torch.randn(3, 128).to(dtype)
    x[1, 5] = torch.nan
    _, codes, scales = encoding_fused.quantize(x, encoding)
    assert dequantize(codes, scales).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("encoding", ["plain", *ENCODINGS])
@pytest.mark.parametrize(("count", "width"), [(1, 576), (3, 128)])
def test_add_norm(dtype, encoding, count, width):
    partials, weight = torch.randn(5, count, width).to(dtype), torch.randn(width).to(dtype)
    residual = torch.randn(5, width).to(dtype)
    streams = residual.clone(), residual.clone()
    how = {"gain": 0.7, "offset": 1.0, "encoding": encoding, "keep_plain": True}
    found = norm.add_norm(partials, streams[0], weight, 0.1, **how)
    expected = norm_reference.add_norm(partials, streams[1], weight, 0.1, **how)
    assert_close(*streams, TOLERANCES[dtype])
    assert_close(found.plain, expected.plain, TOLERANCES[dtype])
    if encoding != "plain":
        assert_no_worse(
            dequantize(*found[1:]), dequantize(*expected[1:]), expected.plain, TOLERANCES[dtype]
        )


def test_norm_of_a_slice_into_a_buffer(dtype):
    partials, weight = torch.randn(4, 1, 208).to(dtype)[..., :128], torch.randn(128).to(dtype)
    out = torch.full((4, 128), torch.nan, dtype=dtype)
    norm.add_norm(partials, None, weight, 1e-6, out=out)
    assert_close(
        out, norm_reference.add_norm(partials, None, weight, 1e-6).plain, TOLERANCES[dtype]
    )


def test_a_scalar_multiplies_the_whole_residual(dtype):
    partials, weight = torch.randn(3, 2, 72).to(dtype), torch.randn(72).to(dtype)
    residual = torch.randn(3, 72).to(dtype)
    expected = 0.3 * (residual.float() + partials.float().sum(1))
    found = norm.add_norm(partials, residual, weight, 0.1, scalar=torch.tensor([0.3]))
    assert_close(residual, expected, TOLERANCES[dtype])
    assert_close(found.plain, F.rms_norm(expected, (72,), weight.float(), 0.1), TOLERANCES[dtype])


@pytest.mark.parametrize("module", [norm, norm_reference])
def test_norms_of_two_sections(dtype, module):
    x = (torch.randn(3, 1100 + 40 + 24) * torch.linspace(0.2, 3, 1164)).to(dtype)
    weights = torch.randn(1140).to(dtype).split([1100, 40])
    *sections, rest = x.float().split([1100, 40, 24], dim=1)
    normed = [
        F.rms_norm(s, w.shape, w.float(), 0.1) for s, w in zip(sections, weights, strict=True)
    ]
    found = module.norm_sections(x, module.mean_squares(x, 1100, 40), *weights, 0.1)
    for pair in zip(found.split([1100, 40, 24], dim=1), (*normed, rest), strict=True):
        assert_close(*pair, TOLERANCES[dtype])


def test_sum_terms(dtype):
    partials = torch.randn(3, 4, 1100)
    assert_close(norm.sum_partials(partials, dtype), partials.sum(1), TOLERANCES[dtype])


@pytest.mark.parametrize("name", [*activation_reference.FUNCTIONS, "clamped_swiglu"])
def test_gated_activation(device, name):
    x = 3 * torch.randn(3, 2 * 1100)
    assert_close(activation.gated(x, name), activation_reference.gated(x, name), 1e-5)


def test_locate(device):
    tokens = torch.randint(0, 999, (3, 70_000), dtype=torch.int32)
    pages = torch.randint(0, 2**28, (3, 4375), dtype=torch.int32)
    rows = torch.tensor([2, 0, 0, 1], dtype=torch.int32)
    positions = torch.tensor([0, 17, 4000, 69_999], dtype=torch.int32)
    arguments = (rows, positions, tokens, pages, 16, torch.rand(24), 1.2)
    found, expected = embedding.locate(*arguments), embedding_reference.locate(*arguments)
    assert torch.equal(found.ids, expected.ids) and torch.equal(found.slots, expected.slots)
    assert_close(found.angles, expected.angles, 1e-5)


@pytest.mark.parametrize("first_id", [0, 40])
def test_embed(dtype, first_id):
    ids = torch.tensor([0, 39, 40, 79, -1, embedding_reference.SUPPLIED], dtype=torch.int32)
    arguments = (ids, torch.randn(40, 72).to(dtype), first_id, torch.randn(6, 72).to(dtype), 3.0)
    expected = embedding_reference.embed(*arguments)
    assert_close(embedding.embed(*arguments), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("pairs", "interleaved", "normed"), [(16, False, True), (8, False, False), (16, True, True)]
)
@pytest.mark.parametrize(("kv_heads", "dim"), [(3, 32), (9, 32), (2, 42)])
def test_rope_and_store(dtype, pairs, interleaved, normed, kv_heads, dim):
    qkv, angles = torch.randn(5, (9 + 2 * kv_heads) * dim).to(dtype), torch.randn(5, 2, pairs)
    norms = tuple(torch.randn(2, dim).to(dtype)) if normed else None
    slots = torch.tensor([9, 3, 4, 15, 0])
    caches = torch.zeros(2, 2, 4, kv_heads, 4, dim, dtype=dtype)
    found, expected = (
        module.rope_and_store(qkv, angles, slots, *cache, norms, 0.1, interleaved)
        for module, cache in zip((rope, rope_reference), caches, strict=True)
    )
    assert_close(found, expected, TOLERANCES[dtype])
    assert_close(caches[0].flatten(0, 3), caches[1].flatten(0, 3), TOLERANCES[dtype])


@pytest.mark.parametrize(("value_dim", "keys_as_values"), [(42, True), (20, False)])
def test_values_that_are_normed_keys_or_narrow(dtype, value_dim, keys_as_values):
    qkv = torch.randn(5, (9 + 3) * 42 + (0 if keys_as_values else 3 * value_dim)).to(dtype)
    angles, slots = torch.randn(5, 2, 8), torch.tensor([9, 3, 4, 15, 0])
    lines, norms = (
        torch.zeros(2, 4, 3, 4, 42 + value_dim, dtype=dtype),
        torch.randn(2, 42).to(dtype),
    )
    how = {"keys_as_values": keys_as_values, "value_norm": True}
    found, expected = (
        module.rope_and_store(
            qkv, angles, slots, own[..., :42], own[..., 42:], tuple(norms), 0.1, False, **how
        )
        for module, own in zip((rope, rope_reference), lines, strict=True)
    )
    assert_close(found, expected, TOLERANCES[dtype])
    assert_close(*lines.flatten(1, 3), TOLERANCES[dtype])


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("rank", "dim"), [(64, 16), (72, 6)])
def test_latent_rope_and_store(dtype, interleaved, rank, dim):
    projected = torch.randn(5, 20 * (32 + dim) + rank + dim).to(dtype)
    queries, latent = projected.split([20 * (32 + dim), rank + dim], dim=1)
    queries = queries.unflatten(1, (20, -1))[..., 32:]
    angles, slots = torch.randn(5, 2, dim // 2), torch.tensor([9, 3, 4, 15, 0])
    gain, caches = torch.randn(rank), torch.zeros(2, 4, 1, 4, rank + dim, dtype=dtype)
    found, expected = (
        module.latent_rope_and_store(
            queries, latent, angles, slots, cache, gain.to(dtype), 0.1, interleaved
        )
        for module, cache in zip((rope, rope_reference), caches, strict=True)
    )
    for pair in (*zip(found, expected, strict=True), caches.flatten(1, 3)):
        assert_close(*pair, TOLERANCES[dtype])


def test_what_is_cached_is_divided_by_its_scale(dtype):
    angles, slots, scales = torch.randn(5, 2, 3), torch.tensor([9, 3, 4, 15, 0]), (0.3, 7.0)
    qkv, gain = torch.randn(5, 15 * 42).to(dtype), torch.randn(36).to(dtype)
    found, plain = torch.zeros(2, 3, 4, 3, 4, 42, dtype=dtype)
    shared = (angles, slots)
    queries = rope.rope_and_store(qkv, *shared, *found[:2], None, 0.1, False, scales=scales)
    expected = rope_reference.rope_and_store(qkv, *shared, *plain[:2], None, 0.1, False)
    assert_close(queries, expected, TOLERANCES[dtype])
    inputs = (qkv[:, :18].unflatten(1, (3, 6)), qkv[:, 18:60], *shared)
    caches = [each[2].view(12, 1, 4, 42) for each in (found, plain)]
    _, entries = rope.latent_rope_and_store(*inputs, caches[0], gain, 0.1, False, scale=5.0)
    _, expected = rope_reference.latent_rope_and_store(*inputs, caches[1], gain, 0.1, False)
    assert_close(5.0 * entries, expected, TOLERANCES[dtype])
    for ours, theirs, scale in zip(found, plain, (*scales, 5.0), strict=True):
        assert_close(scale * ours.flatten(0, 2), theirs.flatten(0, 2), TOLERANCES[dtype])
