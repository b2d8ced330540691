"""MXFP4 experts under moe=triton_kernels. Only their layout can be checked without a GPU."""

import pytest
import torch
from msgspec.structs import replace

from framework.config.compose import compose
from framework.factory.model import build_model
from framework.layers.moe.experts import Experts
from framework.layers.storage import leaves
from framework.parallel.group import Group
from framework.planner.plan import Backend
from framework.planner.planning import check
from framework.weights.loader import load, open_source
from framework.weights.source import Stored
from partita_kernels.moe import reference
from partita_kernels.nvfp4.codes import unpack
from partita_kernels.operands import Activations, Matrix
from partita_kernels.routing.reference import NO_EXPERT
from tests.quant.libraries import gpt_oss_in_mxfp4
from tests.quant.support import expected_logprobs, logprobs, start
from tests.support.engine import plan_for, reference_model
from tests.support.tensors import TOLERANCES, assert_close, assert_errs_no_more

library = pytest.importorskip("triton_kernels.tensor")

from framework.quant.swizzled import SwizzledMxfp4  # noqa: E402
from partita_kernels.moe import ogs, swizzled  # noqa: E402

BF16, CPU, EXPERTS = torch.bfloat16, torch.device("cpu"), 5
HIDDEN, WIDTH = 320, 160  # no tile divides them


def random_experts(parts, inputs):
    """Our matrix; the codes and exponents that it was written from; and their values."""
    format, rows = SwizzledMxfp4(4), parts[0]
    codes = torch.randint(256, (EXPERTS, sum(parts), inputs // 2)).byte()
    exponents = torch.randint(120, 125, (EXPERTS, sum(parts), inputs // 32)).byte()
    matrix = format.allocate((EXPERTS,), list(map(range, parts)), inputs, BF16, codes.device)
    for expert in range(EXPERTS):
        for row in range(0, sum(parts), rows):
            own = codes[expert, row : row + rows]
            scales = exponents[expert, row : row + rows].view(torch.float8_e8m0fnu)
            stored = Stored(own, range(rows), range(inputs), scales, (1, 32))
            format.write(matrix.expert(expert), row, stored)
    values = unpack(codes) * (exponents - 127.0).exp2().repeat_interleave(32, 2)
    return matrix, codes, exponents, values


@pytest.mark.parametrize(("parts", "inputs"), [([WIDTH] * 2, HIDDEN), ([HIDDEN], WIDTH)])
def test_the_layout_is_the_librarys(parts, inputs):
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    matrix, codes, exponents, values = random_experts(parts, inputs)
    theirs = (
        library.convert_layout(library.wrap_torch_tensor(tensor.mT, kind), layout, mx_axis=1)
        for tensor, kind, layout in (
            (codes, library.FP4, HopperMXValueLayout),
            (exponents, None, HopperMXScaleLayout),
        )
    )
    for ours, wanted in zip(swizzled.operands(matrix), theirs, strict=True):
        common = min(ours.data.shape[1], wanted.data.shape[1])  # we pad the inputs otherwise
        assert torch.equal(ours.data[:, :common], wanted.data[:, :common])
        assert not ours.data[:, common:].any() and not wanted.data[:, common:].any()
    assert torch.equal(swizzled.decode(matrix.expert(3)), values[3])


def with_backend(plan):
    return replace(plan, moe=Backend("triton_kernels", "partita_kernels.moe.ogs.Backend"))


@pytest.mark.parametrize("stored", [True, False])
def test_gpt_oss_loads_into_it(checkpoints, tmp_path, stored):
    path = checkpoints("gpt_oss")
    plan = plan_for(gpt_oss_in_mxfp4(path, tmp_path)[0] if stored else path, "quant=mxfp4")
    x, ids = torch.randn(6, 128), torch.arange(12).view(6, 2).int() % 6
    arguments, results = (Activations(x), ids, torch.rand(6, 2)), []
    for each in (with_backend(plan), plan):
        model = build_model(each, CPU, Group())
        load(model.parts, open_source(each, model.architecture, CPU), CPU, quiet=True)
        experts = next(leaf for leaf in leaves(model) if isinstance(leaf, Experts))
        run = experts.backend.run_experts if each is plan else swizzled.run_experts
        results.append(run(*arguments, experts.gate_up, experts.down, "clamped_swiglu"))
    assert_close(*results, TOLERANCES[torch.float32])


def test_the_padding_of_gpt_oss_is_within_a_hundredth_of_the_plan():
    planned = check(compose(["model=gpt_oss_20b", "hardware=h100"]))
    model = build_model(with_backend(planned.plan), torch.device("meta"), Group())
    assert 1 < model.nbytes / planned.memory.weight_bytes < 1.01


@pytest.mark.gpu
@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("packed", [True, False])
def test_biases_and_the_clamped_swiglu(packed):
    ours, plain = [], []
    for parts, inputs in (([WIDTH] * 2, HIDDEN), ([HIDDEN], WIDTH)):
        matrix, _, _, values = random_experts(parts, inputs)
        bias = 3 * torch.randn(EXPERTS, sum(parts)).to(BF16)
        plain.append(Matrix(values.to(BF16), BF16, bias=bias))
        ours.append(matrix._replace(bias=bias) if packed else plain[-1])
    for tokens in (1, 300):
        x, weights = torch.randn(tokens, HIDDEN).to(BF16), 0.2 + torch.rand(tokens, 2)
        ids = torch.rand(tokens, EXPERTS).topk(2).indices.int()
        ids[1::3, 1] = NO_EXPERT
        found, expected = (
            module.run_experts(Activations(x), ids, weights, *matrices, "clamped_swiglu", True)
            for module, matrices in ((ogs, ours), (reference, plain))
        )
        assert_close(found.float().sum(1), expected.sum(1), TOLERANCES[BF16])


@pytest.mark.gpu
def test_gpt_oss_is_served(checkpoints, tmp_path):
    quantized, dequantized = gpt_oss_in_mxfp4(checkpoints("gpt_oss"), tmp_path)
    limits = ("device=cuda", "scheduler.max_batch_tokens=32", "scheduler.max_running=2")
    exact = expected_logprobs(reference_model(dequantized))
    outside, own = (start(quantized, *limits, f"moe={n}") for n in ("triton_kernels", "triton"))
    assert len(outside.runner.graphs) > 0
    assert_errs_no_more(logprobs(outside) - exact, logprobs(own) - exact, 1.5)
