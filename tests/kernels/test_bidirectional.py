"""The kernels of towers and encoders."""

import pytest
import torch

from partita_kernels.embedding import fused as embedding
from partita_kernels.embedding import reference as embedding_reference
from partita_kernels.layer_norm import fused, reference
from partita_kernels.packed_attention import fused as packed_attention
from tests.support.tensors import TOLERANCES, assert_close


@pytest.mark.parametrize(("adds", "biased", "keep_sum"), [(0, 1, 0), (1, 0, 0), (1, 1, 1)])
def test_add_layer_norm(dtype, adds, biased, keep_sum):
    residual, branch = torch.randn(2, 5, 72).to(dtype) + 1
    weight, bias = torch.randn(2, 72).to(dtype)
    operands = (branch if adds else None, weight, bias if biased else None, 1e-5)
    ours, theirs = residual.clone(), residual.clone()
    found = fused.add_layer_norm(ours, *operands, keep_sum=bool(keep_sum))
    expected = reference.add_layer_norm(theirs, *operands, keep_sum=bool(keep_sum))
    assert_close(found, expected, TOLERANCES[dtype])
    assert_close(ours, theirs, TOLERANCES[dtype])


def test_locate_under_m_rope(device):
    tokens, pages = torch.randint(0, 999, (2, 3, 64), dtype=torch.int32)
    rows, positions = torch.tensor([[2, 0, 1], [0, 17, 63]], dtype=torch.int32)
    by_token = torch.randint(-9, 9, (5, 3), dtype=torch.int32)
    shifts = embedding_reference.RopeShifts(by_token, torch.arange(24, dtype=torch.int32) % 3)
    arguments = (rows, positions, tokens, pages, 16, torch.rand(24), 1.2, shifts)
    found, expected = embedding.locate(*arguments), embedding_reference.locate(*arguments)
    assert torch.equal(found.slots, expected.slots)
    assert_close(found.angles, expected.angles, 1e-5)


@pytest.mark.parametrize(("dim", "reach"), [(72, None), (64, 8), (64, None), (32, None)])
def test_packed_attention(device, dtype, dim, reach):
    lengths = [1, 150, 9, 40]
    queries, keys, values = torch.randn(sum(lengths), 9, dim).to(dtype).chunk(3, dim=1)
    packing = packed_attention.Packing.of(lengths, device)
    found = packed_attention.attend(queries, keys, values, packing, 0.2, reach)
    owners, places = torch.arange(4).repeat_interleave(torch.tensor(lengths)), torch.arange(200)
    seen = (owners == owners[:, None]) & ((places - places[:, None]).abs() <= (reach or 200))
    scores = 0.2 * torch.einsum("qhd,khd->hqk", queries.float(), keys.float())
    shares = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    assert_close(found, torch.einsum("hqk,khd->qhd", shares, values.float()), TOLERANCES[dtype])
