"""Checkpoints from compressed-tensors and ModelOpt, against their dequantised twins."""

import copy
import functools
import json

import pytest
import torch

from framework.errors import CheckpointError, ConfigError
from tests.quant.libraries import UNQUANTIZED, by_compressed_tensors, weights
from tests.quant.support import (
    assert_runs_as,
    edited,
    expected_logprobs,
    loaded_tensors,
    logprobs,
    pooled,
    start,
)
from tests.support.engine import reference_model

CODE_TYPES = {
    "w8a8_int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "fp8_block": torch.float8_e4m3fn,
    "nvfp4": torch.uint8,
}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("family", "scheme", "format"),
    [
        ("deepseek_v3", "int8", "w8a8_int8"),
        ("llama", "int8_tensor", "w8a8_int8"),
        ("mixtral", "fp8_tensor", "fp8"),
        ("qwen2_moe", "fp8_channel", "fp8"),
        ("deepseek_v2", "fp8_block", "fp8_block"),
        ("qwen2", "fp8_block", "fp8_block"),  # ragged blocks, and parts that end inside one
        ("deepseek_v2", "nvfp4", "nvfp4"),
        ("llama", "nvfp4_a16", "nvfp4"),
        ("qwen3_moe", "FP8_DEFAULT_CFG", "fp8"),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG", "nvfp4"),
    ],
)
def test_it_matches_its_dequantised_twin(published, exact_activations, family, scheme, format):
    pair = published(family, scheme)
    engine = start(pair.quantized)
    assert engine.plan.quantization.name == format
    held = list(loaded_tensors(engine.runner.model))
    codes = sum(tensor.numel() for tensor in held if tensor.dtype == CODE_TYPES[format])
    assert codes > sum(tensor.numel() for tensor in held if tensor.dtype == torch.float32)
    assert_runs_as(engine, pair.dequantized)
    assert_runs_as(start(pair.quantized, "quant=none"), pair.dequantized)


@pytest.mark.parametrize(
    ("scheme", "format"),
    [("fp8_block", "w8a8_int8"), ("fp8_block", "nvfp4"), ("nvfp4", "fp8"), ("nvfp4", "fp8_block")],
)
def test_converting_it_equals_converting_its_twin(published, exact_activations, scheme, format):
    pair = published("deepseek_v2", scheme)
    found, expected = (logprobs(start(path, f"quant={format}")) for path in pair[:2])
    # Twins differ in float32's last bit, and that moves the codes that lie on a tie.
    exact = expected_logprobs(reference_model(pair.dequantized))
    assert (found - expected).abs().median() < 0.5 * (expected - exact).abs().median()


@pytest.mark.parametrize(
    ("family", "scheme", "silent"),
    [("deepseek_v3", "int8", True), ("deepseek_v2", "nvfp4", True), ("qwen2", "fp8_block", False)],
)
def test_other_publishers_spellings(published, exact_activations, tmp_path, family, scheme, silent):
    pair = published(family, scheme)
    settings = None if silent else {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with edited(pair.quantized, tmp_path, quantization_config=settings) as tensors:
        for name in [] if silent else [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)
    assert_runs_as(start(tmp_path), pair.dequantized)


def test_modelopt_may_leave_config_json_silent(published, tmp_path):
    pair = published("qwen3_moe", "NVFP4_DEFAULT_CFG")
    with edited(pair.quantized, tmp_path, quantization_config=None):
        assert "NVFP4" in json.dumps(json.loads((tmp_path / "hf_quant_config.json").read_text()))
    assert_runs_as(start(tmp_path), pair.dequantized)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float8_e8m0fnu])
def test_ue8m0_scales(published, exact_activations, tmp_path, dtype):
    pair = published("deepseek_v2", "fp8_block")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    with (
        edited(pair.quantized, tmp_path / "ours", quantization_config=settings) as tensors,
        edited(pair.dequantized, tmp_path / "twin") as twin,
    ):
        for name in pair.modules:
            exponents = tensors.pop(f"{name}.weight_scale").log2().round()
            as_bytes = (exponents + 127).to(torch.uint8)
            scales = exponents.exp2() if dtype == torch.float32 else as_bytes.view(dtype)
            tensors[f"{name}.weight_scale_inv"] = scales
            codes = tensors[f"{name}.weight"].float()
            spread = torch.kron(exponents.exp2(), torch.ones(128, 128))
            twin[f"{name}.weight"] = codes * spread[: len(codes), : codes.shape[1]]
    assert_runs_as(start(tmp_path / "ours"), tmp_path / "twin")


@pytest.mark.parametrize("scheme", ["int8", "fp8_block", "nvfp4"])
def test_a_quantised_embedding_head_and_router(checkpoints, exact_activations, tmp_path, scheme):
    group = {"targets": ["Embedding"], "weights": weights("channel"), "format": "naive-quantized"}
    table = {"table": group}
    pair = by_compressed_tensors(checkpoints("qwen3_moe"), tmp_path, scheme, [], table)
    assert {"lm_head", "model.embed_tokens", "model.layers.0.mlp.gate"} <= pair.modules.keys()
    assert_runs_as(start(pair.quantized), pair.dequantized)


@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp.gate"])
def test_int8_without_a_scale_is_not_taken_for_values(published, tmp_path, name):
    with edited(published("deepseek_v3", "int8").quantized, tmp_path) as tensors:
        name = name.replace("0", "1")
        tensors[f"{name}.weight"] = (100 * tensors[f"{name}.weight"]).to(torch.int8)
    with pytest.raises(CheckpointError, match=f"lacks the tensor {name}.weight_scale$"):
        start(tmp_path)


def test_stacked_experts_with_a_scale_a_row(checkpoints, exact_activations, tmp_path):
    source, settings = (
        checkpoints("granitemoe"),
        {"quant_method": "fp8", "ignored_layers": "self_attn"},
    )
    with (
        edited(source, tmp_path / "ours", quantization_config=settings) as tensors,
        edited(source, tmp_path / "twin") as twin,
    ):
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            scales = tensors[f"{name}_scale"] = tensors[name].abs().amax(2, keepdim=True) / 448
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
            twin[name] = tensors[name].float() * scales
    assert_runs_as(start(tmp_path / "ours"), tmp_path / "twin")


def test_skipped_layers_stay_unquantised(checkpoints, tmp_path):
    ignore = [*UNQUANTIZED, "re:.*self_attn", DOWN]
    pair = by_compressed_tensors(checkpoints("llama"), tmp_path, "nvfp4", ignore)
    assert_runs_as(start(pair.quantized), pair.dequantized)


@pytest.mark.parametrize("scheme", ["int8_static", "int8_asymmetric"])
def test_static_scales_are_applied_as_the_library_applies_them(published, scheme):
    from compressed_tensors.quantization import fake_quantize

    def quantize_input(theirs, _, inputs):
        wanted, zero_point = theirs.quantization_scheme.input_activations, None
        if not wanted.symmetric:
            zero_point = theirs.input_zero_point
        return fake_quantize(inputs[0], theirs.input_scale, zero_point, wanted)

    pair = published("llama", scheme)
    model = copy.deepcopy(reference_model(pair.dequantized))
    for name, theirs in pair.modules.items():
        model.get_submodule(name).register_forward_pre_hook(
            functools.partial(quantize_input, theirs)
        )
    expected = pooled(expected_logprobs, model)
    static, dynamic = (start(pair.quantized, *more) for more in ((), ("quant.scheme=dynamic",)))
    assert (pooled(logprobs, static) - expected).abs().quantile(0.25) < 1e-4
    assert (pooled(logprobs, dynamic) - expected).abs().quantile(0.25) > 1e-2


def test_a_static_checkpoint_needs_every_input_scale(published, tmp_path):
    with edited(published("llama", "int8_static").quantized, tmp_path) as tensors:
        del tensors[f"{DOWN}.input_scale"]
    with pytest.raises(CheckpointError, match=f"lacks {DOWN}.input_scale"):
        start(tmp_path)
    with pytest.raises(ConfigError, match="needs a w8a8_int8 checkpoint with input scales"):
        start(published("llama", "int8_tensor").quantized, "quant.scheme=static")


@pytest.mark.parametrize(
    ("family", "scheme", "suffix"),
    [
        ("llama", "int8_tensor", "weight_scale"),
        ("llama", "int8_static", "input_scale"),
        ("qwen2", "fp8_block", "weight_scale"),
        ("llama", "nvfp4_a16", "weight_scale"),
        ("llama", "nvfp4_a16", "weight_global_scale"),
    ],
)
def test_a_nan_or_misshapen_scale_is_named(published, tmp_path, family, scheme, suffix):
    source, name = published(family, scheme).quantized, f"{DOWN}.{suffix}"
    with edited(source, tmp_path) as tensors:
        tensors[name].view(-1)[-1] = torch.nan
    with pytest.raises(
        CheckpointError, match=f"{name} in model.safetensors holds a scale that is NaN"
    ):
        start(tmp_path)
    with edited(source, tmp_path) as tensors:
        tensors[name] = torch.cat([tensors[name]] * 3)
    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors has the shape"):
        start(tmp_path)
