"""The GEMMs in Gluon. The interpreter cannot run it, so these need the GPU."""

import subprocess
import sys

import pytest
import torch

from partita_kernels.activation_quant.reference import dequantize, quantize
from partita_kernels.gemm import fused, reference
from partita_kernels.gemm.choice import (
    dense_kernel,
    expert_kernel,
    pipelines_by_channel,
    sharing_teams,
    summed_kind,
)
from partita_kernels.gpu import current_gpu
from partita_kernels.moe import fused as moe
from partita_kernels.moe import reference as moe_reference
from partita_kernels.operands import Activations, Matrix
from partita_kernels.routing.reference import NO_EXPERT
from tests.support.tensors import TOLERANCES, assert_close, assert_no_worse, random_matrix

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper():
    if not current_gpu().gluon:
        pytest.skip("needs Hopper and a Triton whose Gluon we know")
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1100, 4100])
def test_dense(dtype, tokens):
    weight = random_matrix("fp8_group", dtype, [1408, 1408], 640)
    x = quantize(torch.randn(tokens, 640).to(dtype), "fp8_group")
    assert dense_kernel(tokens, weight, "whole") == "pipeline"
    expected = reference.linear_partials(x, weight, precise=True)[:, 0]
    assert_close(fused.linear(x, weight), expected, TOLERANCES[dtype])
    for activation in ("silu", "gelu_tanh"):
        gated = reference.gated(expected, activation)
        assert_close(fused.gated_linear(x, weight, None, activation), gated, TOLERANCES[dtype])


def uneven_input(tokens, inputs, encoding, dtype=torch.bfloat16):
    values = torch.randn(tokens, inputs) * torch.logspace(-1, 1, inputs) * torch.rand(tokens, 1)
    return quantize(values.to(dtype), encoding)


def assert_matches(x, weight, kind):
    expected = reference.linear_partials(x, weight, precise=True)[:, 0]
    if kind == "gated":
        found, expected = (
            fused.gated_linear(x, weight, None, "silu"),
            reference.gated(expected, "silu"),
        )
    else:
        found = (
            fused.linear(x, weight) if kind == "whole" else fused.linear_partials(x, weight).sum(1)
        )
    assert_close(found, expected, TOLERANCES[weight.dtype])


@pytest.mark.parametrize(
    ("encoding", "tokens"),
    [
        ("fp8_group", 2),
        ("fp8_group", 17),
        ("fp8_group", 61),
        ("plain", 9),
        ("int8", 33),
        ("fp8", 5),
    ],
)
@pytest.mark.parametrize(
    ("kind", "parts", "inputs"),
    [
        ("whole", [5120], 1152),
        ("whole", [17024], 640),
        ("gated", [8576, 8576], 1408),
        ("gated", [17408, 17408], 768),
        ("gated", [2304, 2304], 1408),
        ("terms", [2048], 4096),
        ("terms", [4096], 6016),
    ],
)
def test_stream(encoding, tokens, kind, parts, inputs):
    weight = random_matrix(encoding, torch.bfloat16, parts, inputs)
    assert dense_kernel(tokens, weight, kind) == "stream"
    assert_matches(uneven_input(tokens, inputs, encoding), weight, kind)


@pytest.mark.parametrize(("encoding", "tokens"), [("plain", 61), ("int8", 3), ("fp8_group", 19)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1664, 3968), (128, 6528)])
def test_too_few_rows_are_streamed_in_splits_and_summed(encoding, tokens, outputs, inputs):
    weight = random_matrix(encoding, torch.bfloat16, [outputs], inputs)
    assert dense_kernel(tokens, weight, "whole") == "summed"
    assert dense_kernel(tokens, weight, summed_kind(weight, has_bias=False)) == "stream"
    assert_matches(uneven_input(tokens, inputs, encoding), weight, "whole")


@pytest.mark.parametrize(("tokens", "experts", "inputs"), [(2, 384, 7168), (45, 192, 3136)])
def test_a_deep_router_is_streamed_in_float32(tokens, experts, inputs):
    weight = random_matrix("plain", torch.bfloat16, [experts], inputs)
    assert dense_kernel(tokens, weight, "precise") == "stream"
    x = uneven_input(tokens, inputs, "plain")
    found = fused.linear_partials(x, weight, precise=True).sum(1)
    assert_close(found, x.plain.double() @ weight.values.double().T, 1e-5)


@pytest.mark.parametrize("encoding", ["fp8_group", "int8"])
@pytest.mark.parametrize(
    ("kind", "parts", "inputs", "tokens"),
    [
        ("whole", [5120], 6016, 1055),
        ("whole", [5120], 12288, 200),
        ("gated", [4352, 4352], 5120, 470),
    ],
)
def test_teams_that_share_steps(encoding, kind, parts, inputs, tokens):
    weight = random_matrix(encoding, torch.bfloat16, parts, inputs)
    assert dense_kernel(tokens, weight, kind) == "pipeline" and sharing_teams(tokens, weight)
    steps = [uneven_input(tokens, inputs, encoding) for _ in range(2)]
    assert_matches(steps[0], weight, kind)
    # In turn and without a pause, so that sums taken too early would be those of the other step.
    results = [fused.linear(x, weight) for x in steps * 20]
    assert all(torch.equal(result, results[at % 2]) for at, result in enumerate(results))


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 470), (torch.float16, 301)])
def test_a_gated_gemm_in_16_bits(dtype, tokens):
    weight = random_matrix("plain", dtype, [4352, 4352], 2944)
    assert dense_kernel(tokens, weight, "gated") == "pipeline"
    assert bool(sharing_teams(tokens, weight)) == (tokens == 470)
    strided = torch.randn(tokens, 2952).to(dtype)[:, 3:2947]
    assert_matches(Activations(strided), weight, "gated")


@pytest.mark.parametrize("tokens", [470, 4100])
def test_a_gated_gemm_quantises_for_the_next(tokens):
    weight = random_matrix("fp8_group", torch.bfloat16, [4352, 4352], 5120)
    x = uneven_input(tokens, 5120, "fp8_group")
    found, expected = (each.gated_codes(x, weight, "silu") for each in (fused, reference))
    assert_no_worse(*(dequantize(*each[1:]) for each in (found, expected)), expected.plain, 0.004)
    assert_close(found.scales, expected.scales, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("tokens", [25, 700, 5000])
@pytest.mark.parametrize(("experts", "width"), [(70, 384), (260, 128), (90, 256)])
def test_experts(experts, width, tokens):
    dtype, hidden, choices = torch.bfloat16, 1024, 6
    gate_up = random_matrix("fp8_group", dtype, [width, width], hidden, experts=(experts,))
    down = random_matrix("fp8_group", dtype, [hidden], width, experts=(experts,))
    assert expert_kernel(tokens, choices, gate_up, gated=True) == "pipeline"
    assert expert_kernel(tokens, choices, down, gated=False) == "pipeline"
    values = [dequantize(down.values[e], down.scales[e], down.scale_rows) for e in range(experts)]
    exact_down = Matrix(torch.stack(values).to(dtype), dtype)

    def step():
        popularity = torch.logspace(-4, 0, experts)[torch.randperm(experts)]
        ids = torch.multinomial(popularity.expand(tokens, -1), choices).int()
        ids[::7, 2] = NO_EXPERT
        x = quantize(torch.randn(tokens, hidden).to(dtype), "fp8_group")
        return x, ids, torch.rand(tokens, choices), gate_up

    # In turn and without a pause, so that rows read too early would be those of the other step.
    steps = [step(), step()]
    results = [moe.run_experts(*inputs, down, "silu", True) for inputs in steps * 10]
    for first, inputs in enumerate(steps):
        assert all(torch.equal(results[first], again) for again in results[first::2])
        expected = moe_reference.run_experts(*inputs, down, "silu", True).sum(1)
        exact = moe_reference.run_experts(*inputs, exact_down, "silu", True).sum(1)
        assert_no_worse(results[first].float().sum(1), expected, exact, TOLERANCES[dtype])


def test_a_step_of_padding_alone_ends():
    gate_up = random_matrix("fp8_group", torch.bfloat16, [384, 384], 1024, experts=(70,))
    down = random_matrix("fp8_group", torch.bfloat16, [1024], 384, experts=(70,))
    x, ids = quantize(torch.randn(25, 1024), "fp8_group"), torch.full((25, 6), NO_EXPERT).int()
    assert not moe.run_experts(x, ids, torch.ones(25, 6), gate_up, down, "silu", True).any()


@pytest.mark.parametrize("encoding", ["int8", "fp8"])
@pytest.mark.parametrize("parts", [[1408, 1408], [2112], [2960]])
def test_dense_by_channel(encoding, parts):
    dtype, tokens = torch.bfloat16, 1300
    weight = random_matrix(encoding, dtype, parts, 1152)
    x = quantize((torch.randn(tokens, 1152) * torch.rand(tokens, 1)).to(dtype), encoding)
    assert dense_kernel(tokens, weight, "whole") == "pipeline"
    expected = reference.linear_partials(x, weight, precise=True)[:, 0]
    assert_close(fused.linear(x, weight), expected, TOLERANCES[dtype])
    gated = reference.gated(expected, "clamped_swiglu")
    assert_close(fused.gated_linear(x, weight, None, "clamped_swiglu"), gated, TOLERANCES[dtype])


@pytest.mark.parametrize("encoding", ["int8", "fp8"])
def test_experts_by_channel(encoding):
    dtype, experts, tokens = torch.bfloat16, 11, 1500
    gate_up = random_matrix(encoding, dtype, [1152, 1152], 1280, experts=(experts,))
    down = random_matrix(encoding, dtype, [1280], 1152, experts=(experts,))
    assert all(pipelines_by_channel(3 * tokens, each) for each in (gate_up, down))
    ids = torch.multinomial(torch.logspace(-4, 0, experts).expand(tokens, -1), 3).int()
    ids[::7, 2] = NO_EXPERT
    x = quantize(torch.randn(tokens, 1280).to(dtype), encoding)
    inputs = x, ids, torch.rand(tokens, 3), gate_up
    exact_down = Matrix((down.values.float() * down.scales).to(dtype), dtype)
    found = moe.run_experts(*inputs, down, "silu", True).float().sum(1)
    expected, exact = (
        moe_reference.run_experts(*inputs, each, "silu", True).sum(1) for each in (down, exact_down)
    )
    assert_no_worse(found, expected, exact, TOLERANCES[dtype])


BUSY = """
import torch
while True:
    torch.cuda._sleep(10**8)
    torch.cuda.synchronize()
    print(flush=True)
"""


@pytest.mark.parametrize("encoding", ["int8", "fp8_group"])
def test_a_process_that_shares_the_gpu_changes_no_result(encoding):
    weight = random_matrix(encoding, torch.bfloat16, [7168], 2048)
    x = quantize(torch.randn(8192, 2048).bfloat16(), encoding)
    assert dense_kernel(x.tokens, weight, "whole") == "pipeline"
    alone = fused.linear(x, weight)
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            changed = sum((fused.linear(x, weight) != alone).any() for _ in range(2000)).item()
        finally:
            other.kill()
    assert changed == 0
