"""Our fused and stacked matrices, against torchao's quantisation of each projection alone."""

import copy
import pkgutil

import pytest
import torch

from framework.errors import ConfigError
from framework.planner.formats import Torchao
from framework.weights.source import Stored
from kernels.operands import Activations
from tests.quant.support import PROMPT, edited, expected_logprobs, logprobs, start
from tests.support.engine import plan_for, reference_model
from tests.support.tensors import assert_close

quantization = pytest.importorskip("torchao.quantization")

ERRORS = {
    "int8_weight_only": 0.015,
    "fp8_weight_only": 0.035,
    "fp8_dynamic": 0.05,
    "int4_weight_only": 0.12,
    "gemlite_int4": 0.12,
}


def implementation(scheme):
    declaration = Torchao.schemes[scheme]
    for module in declaration.packages:
        pytest.importorskip(module)
    return pkgutil.resolve_name(declaration.implementation)()


@pytest.mark.parametrize("scheme", ["int8_weight_only", "fp8_weight_only"])
def test_a_model_matches_torchao_on_transformers(checkpoints, scheme):
    model = copy.deepcopy(reference_model(checkpoints("llama")))
    quantization.quantize_(model.model, implementation(scheme).config())
    engine = start(checkpoints("llama"), "quant=torchao", f"quant.scheme={scheme}")
    torch.testing.assert_close(logprobs(engine), expected_logprobs(model), atol=1e-3, rtol=0)


def test_experts_match_their_dequantised_twin(checkpoints, tmp_path):
    with edited(checkpoints("qwen3_moe"), tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            held = quantization.Int8Tensor.from_hp(tensors[name], quantization.PerRow())
            tensors[name] = held.dequantize()
    found = logprobs(start(checkpoints("qwen3_moe"), "quant=torchao"))
    expected = expected_logprobs(reference_model(tmp_path))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("quant.scheme=int4_weight_only", "needs a CUDA GPU"),
        ("quant.scheme=int3", "use quant.scheme=int8_weight_only or"),
    ],
)
def test_refusals(checkpoints, override, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_for(checkpoints("llama"), "quant=torchao", override)


def test_a_missing_package_is_refused_with_the_install_command(checkpoints, monkeypatch):
    monkeypatch.setattr("framework.planner.formats.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install torchao"):
        plan_for(checkpoints("llama"), "quant=torchao")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", Torchao.schemes)
def test_each_scheme_multiplies_and_takes_the_planned_bytes(scheme):
    form, device, parts = implementation(scheme), torch.device("cuda"), [range(256), range(128)]
    weight = form.allocate((2,), parts, 512, torch.bfloat16, device)
    assert weight.nbytes == 2 * Torchao.schemes[scheme].matrix_bytes(384, 512, 2)
    values = torch.randn(2, 384, 512, device=device) * (0.5 + torch.rand(2, 384, 1, device=device))
    for expert in range(2):
        for row, rows in zip((0, 256), parts, strict=True):
            part = values[expert, row : row + len(rows)]
            form.write(weight.expert(expert), row, Stored(part, rows, range(512)))
    x = torch.randn(5, 512, device=device).bfloat16()
    for expert in range(2):
        found = form.products(None).linear(Activations(x), weight.expert(expert))
        assert_close(found, x.float() @ values[expert].T, ERRORS[scheme])


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", Torchao.schemes)
def test_each_scheme_serves_under_graphs(checkpoints, scheme):
    path, limits = (
        checkpoints("qwen3"),
        ("scheduler.max_batch_tokens=16", "scheduler.max_running=1"),
    )
    model = copy.deepcopy(reference_model(path, "cuda", torch.bfloat16))
    quantization.quantize_(model.model, implementation(scheme).config())
    on_gpu = ("device=cuda", "dtype=bfloat16", *limits)
    engine = start(path, *on_gpu, "quant=torchao", f"quant.scheme={scheme}")
    assert len(engine.runner.graphs) > 0
    exact, theirs = expected_logprobs(reference_model(path)), expected_logprobs(model, PROMPT)
    assert (logprobs(engine) - exact).abs().mean() < 1.5 * (theirs - exact).abs().mean()
