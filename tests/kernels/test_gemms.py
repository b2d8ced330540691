import pytest
import torch

from partita_kernels.activation.reference import halves
from partita_kernels.activation_quant.reference import dequantize, quantize
from partita_kernels.gemm import fused, reference
from partita_kernels.gemm.choice import dense_kernel
from partita_kernels.gemm.per_head import per_head_matmul
from partita_kernels.gemm.tile import Tiles
from partita_kernels.moe import fused as moe
from partita_kernels.moe import reference as moe_reference
from partita_kernels.operands import Activations, Matrix
from partita_kernels.routing.reference import NO_EXPERT
from tests.support.tensors import (
    CODE_ERRORS,
    FORMATS,
    TOLERANCES,
    assert_close,
    assert_no_worse,
    random_matrix,
)


@pytest.mark.parametrize("encoding", FORMATS)
@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_linear(dtype, encoding, tokens):
    weight = random_matrix(encoding, dtype, [192, 80], 320)
    x, bias = quantize(torch.randn(tokens, 320).to(dtype), encoding), torch.randn(272).to(dtype)
    expected = reference.linear_partials(x, weight, bias, precise=True)[:, 0]
    assert_close(fused.linear(x, weight, bias), expected, TOLERANCES[dtype])
    assert_close(fused.linear_partials(x, weight, bias).sum(1), expected, TOLERANCES[dtype])
    gated = reference.gated(expected, "silu")
    assert_close(fused.gated_linear(x, weight, bias, "silu"), gated, TOLERANCES[dtype])


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 5120), (13, 328)])
def test_a_narrow_matrix_is_read_again_for_each_token(dtype, tokens, inputs):
    weight = random_matrix("plain", dtype, [24, 24], inputs)
    x = Activations(torch.randn(tokens, inputs + 8).to(dtype)[:, :inputs])
    assert dense_kernel(tokens, weight, "whole") == "vectors"
    expected = reference.linear_partials(x, weight, precise=True)[:, 0]
    assert_close(fused.linear(x, weight), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("encoding", ["plain", "int8", "fp8_group"])
def test_a_narrow_and_deep_matrix_is_split_and_summed(dtype, encoding):
    weight = random_matrix(encoding, dtype, [94], 6152)
    x, bias = quantize(torch.randn(37, 6152).to(dtype), encoding), torch.randn(94).to(dtype)
    assert dense_kernel(37, weight, "whole", has_bias=True) == "summed"
    expected = reference.linear_partials(x, weight, bias, precise=True)[:, 0]
    assert_close(fused.linear(x, weight, bias), expected, TOLERANCES[dtype])


def test_a_long_row_is_split_for_one_token(dtype):
    weight, x = random_matrix("plain", dtype, [150], 5760), torch.randn(1, 5760).to(dtype)
    assert dense_kernel(1, weight, "terms") == "vectors"
    partials = fused.linear_partials(Activations(x), weight)
    assert partials.shape[1] == 3
    assert_close(partials.sum(1), x.float() @ weight.values.float().T, 1e-4)


@pytest.mark.parametrize("encoding", ["int8", "fp8", "fp8_group"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_product_encodes_its_own_input(dtype, encoding, tokens):
    weight = random_matrix(encoding, dtype, [528], 320)
    x = (torch.randn(tokens, 320) * torch.logspace(-1, 1, 320)).to(dtype)
    expected = reference.linear_partials(fused.quantize(x, encoding), weight, precise=True)[:, 0]
    assert_close(fused.linear_partials(Activations(x), weight).sum(1), expected, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(576, 576), (576, 1536), (904, 2896), (40, 1096)])
def test_f32_sizes_that_no_tile_divides(encoding, outputs, inputs):
    torch.manual_seed(0)
    with torch.device("cuda"):
        weight = random_matrix(encoding, torch.bfloat16, [outputs], inputs)
        for tokens in (1, 3, 40, 81, 300):
            plain = torch.randn(tokens, inputs).bfloat16()
            x = fused.quantize(plain, encoding)
            expected = reference.linear_partials(x, weight, precise=True)[:, 0]
            for given in (x, Activations(plain)):
                found = fused.linear_partials(given, weight).sum(1)
                assert_close(found, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("encoding", ["int8", "fp8", "fp8_group"])
@pytest.mark.parametrize("inputs", [768, 2064, 7168])
def test_one_token_against_long_rows(device, encoding, inputs):
    weight = random_matrix(encoding, torch.float32, [2112 if device.type == "cuda" else 8], inputs)
    x = quantize(torch.randn(1, inputs) * torch.logspace(-1, 1, inputs), encoding)
    expected = (
        dequantize(*x[1:]).double()
        @ dequantize(weight.values, weight.scales, weight.scale_rows).double().T
    )
    assert_close(fused.linear(x, weight), expected, 1e-5)


@pytest.mark.parametrize("encoding", FORMATS)
@pytest.mark.parametrize(
    "tiles",
    [
        Tiles(16, 64, 128, 4, 3, swap=True, tma=True, splits=2),
        Tiles(64, 32, 64, 4, 2, band=2, splits=4),
    ],
)
def test_any_tiling_gives_the_same_product(dtype, encoding, tiles):
    weight = random_matrix(encoding, dtype, [200], 336)
    x, bias = quantize(torch.randn(130, 336).to(dtype), encoding), torch.randn(200).to(dtype)
    expected = reference.linear_partials(x, weight, bias, precise=True)[:, 0]
    # Hopper's tensor cores keep about 14 bits while they sum FP8 products.
    tolerance = 1e-3 if "fp8" in encoding else 1e-5
    assert_close(fused.matmul(x, weight, bias, tiles).sum(1), expected, tolerance)


@pytest.mark.parametrize("tokens", [1, 70])
def test_router_logits_keep_float32(dtype, tokens):
    weight, x = (
        random_matrix("plain", dtype, [7], 1024),
        quantize(torch.randn(tokens, 1024).to(dtype), "plain"),
    )
    expected = x.plain.double() @ weight.values.double().T
    assert_close(fused.linear_partials(x, weight, precise=True).sum(1), expected, 1e-5)


@pytest.mark.parametrize("encoding", ["int8", "fp8", "fp8_group"])
def test_quantised_reference_is_near_the_plain_product(device, encoding):
    weight, x = random_matrix(encoding, torch.float32, [64], 320), torch.randn(4, 320)
    expected = x @ dequantize(weight.values, weight.scales, weight.scale_rows).T
    assert_close(reference.linear(quantize(x, encoding), weight), expected, CODE_ERRORS[encoding])


@pytest.mark.parametrize("tokens", [3, 70])
def test_per_head_product(dtype, tokens):
    x, up = torch.randn(tokens, 3, 48).to(dtype)[..., :32], torch.randn(3, 80, 32).to(dtype)
    weight, count = up[:, 16:].mT, torch.tensor([tokens - 1], dtype=torch.int32)
    found = per_head_matmul(x, weight, count, mostly_live=tokens < 10)
    expected = torch.einsum("thk,hkn->thn", x.float(), weight.float())
    assert_close(found[:-1], expected[:-1], TOLERANCES[dtype])


@pytest.mark.parametrize("encoding", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"),
    [
        *((tokens, 160, 144) for tokens in (2, 9, 90, 300, 600)),
        pytest.param(2, 2048, 768, marks=pytest.mark.gpu),
    ],
)
def test_experts(device, dtype, encoding, tokens, hidden, width, activation="silu"):
    if hidden > 160 and device.type == "cpu":
        pytest.skip("too slow to interpret")
    gate_up = random_matrix(encoding, dtype, [width] * halves(activation), hidden, experts=(5,))
    down = random_matrix(encoding, dtype, [hidden], width, experts=(5,))
    if activation == "clamped_swiglu":  # with biases that reach its limits
        gate_up = gate_up._replace(bias=(5 * torch.randn(5, 2 * width)).to(dtype))
        down = down._replace(bias=(9 * torch.randn(5, hidden)).to(dtype))
    x = quantize(torch.randn(tokens, hidden).to(dtype), encoding)
    popularity = torch.tensor([4.0, 1e-9, 1.0, 1.0, 2.0]).expand(tokens, -1)
    ids, weights = torch.multinomial(popularity, 2).int(), torch.rand(tokens, 2)
    ids[0, 1] = ids[-1, 0] = NO_EXPERT
    arguments = (x, ids, weights, gate_up, down, activation, True)
    found, expected = moe.run_experts(*arguments), moe_reference.run_experts(*arguments)
    # A last-bit difference in the first GEMM can move a code of the second's input by a whole
    # step, so both are compared with the same weights on an input that is not quantised.
    if down.scales is not None:
        values = [dequantize(down.values[e], down.scales[e], down.scale_rows) for e in range(5)]
        down = Matrix(torch.stack(values).to(dtype), dtype, bias=down.bias)
    exact = moe_reference.run_experts(x, ids, weights, gate_up, down, activation, True)
    assert_no_worse(found.float().sum(1), expected.sum(1), exact.sum(1), TOLERANCES[dtype])


@pytest.mark.parametrize("encoding", ["plain", "int8", "fp8_group"])
@pytest.mark.parametrize("tokens", [2, 90])
def test_experts_and_mlps_without_a_gate(device, dtype, encoding, tokens):
    test_experts(device, dtype, encoding, tokens, 160, 144, "relu2")
    weight = random_matrix(encoding, dtype, [144], 160)
    x = quantize(torch.randn(tokens, 160).to(dtype), encoding)
    expected = reference.linear_partials(x, weight, precise=True)[:, 0].relu().square()
    assert_close(fused.gated_linear(x, weight, None, "relu2"), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("encoding", "tokens"), [("plain", 2), ("plain", 40), ("int8", 2), ("fp8_group", 40)]
)
def test_experts_with_biases_and_a_clamp(device, dtype, encoding, tokens):
    test_experts(device, dtype, encoding, tokens, 160, 144, "clamped_swiglu")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5, 4000])
@pytest.mark.parametrize("backend", [moe, moe_reference])
def test_f25_the_last_expert_of_a_tensor_past_32_bits(backend, tokens):
    torch.manual_seed(0)
    with torch.device("cuda"):
        matrices = []
        for shape in ((256, 4096, 7168), (256, 7168, 2048)):
            codes, scales = torch.zeros(shape, dtype=torch.int8), torch.rand(*shape[:2], 1) / 4000
            codes[255].random_(-127, 128)
            matrices.append(Matrix(codes, torch.bfloat16, "int8", scales))
        x = quantize(torch.randn(tokens, 7168).bfloat16(), "int8")
        ids, weights = torch.full((tokens, 1), 255, dtype=torch.int32), torch.ones(tokens, 1)
        found = backend.run_experts(x, ids, weights, *matrices, "silu")
        gate_up, down = (matrix.expert(255) for matrix in matrices)
        # A row's largest inner value may round the other way, and then so do many of its codes.
        inner = reference.gated_linear(x, gate_up, None, "silu")
        exact = inner.float() @ (down.values * down.scales).T
        assert_no_worse(found[:, 0], reference.linear(quantize(inner, "int8"), down), exact, 0.0)
