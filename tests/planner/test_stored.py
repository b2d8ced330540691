import json
import re

import pytest

from framework.errors import ConfigError
from framework.planner.stored import recognize

INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"


def compressed(weights=(), activations=(), targets=("Linear",), **others):
    group = {
        "targets": list(targets),
        "weights": INT8 | {"strategy": "channel"} | dict(weights),
        "input_activations": activations is not None
        and INT8 | {"dynamic": True} | dict(activations),
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


def stored(settings):
    return recognize({"quantization_config": settings}, {}, {})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, "none"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        (compressed(NVFP4, None), "nvfp4"),
        (compressed(NVFP4 | {"group_size": 32}), "mxfp4"),
        (compressed(activations=None), "w8a16"),
        (compressed(), "w8a8_int8"),
        (compressed({"type": "float"}, {"dynamic": False}), "fp8"),
        (
            compressed({"type": "float", "strategy": "block", "block_structure": [128, 128]}),
            "fp8_block",
        ),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {}}, "none"),
    ],
)
def test_declared_formats(settings, expected):
    assert stored(settings).format == expected
    assert recognize({"compression_config": settings}, {}, {}).format == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method=bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 48}, "groups of 48"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "malformed"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        (compressed(NVFP4 | {"group_size": 64}), "FP4 groups of 64"),
        (compressed({"num_bits": 4}), "int4 weights that are not pack-quantized"),
        (compressed({"symmetric": False}), "asymmetric weights"),
        (compressed({"strategy": "group"}), "by group"),
        (compressed(ignore=["re:("]), "malformed"),
        ("fp8", "malformed"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        stored(settings)


@pytest.mark.parametrize(
    ("settings", "skipped", "kept"),
    [
        ({"quant_method": "fp8", "ignored_layers": ["mlp.gate"]}, "a.mlp.gate", "a.mlp.gate_proj"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["layers.1"]}, DOWN, "a.layers.10.b"),
        ({"quant_algo": "FP8", "exclude_modules": ["x", "*self_attn*"]}, Q, DOWN),
        (compressed(ignore=["lm_head", Q]), Q, f"{Q}2"),
        (compressed(ignore=[r"re:model\.layers\.0"]), Q, f"draft.{Q}"),
        (compressed(ignore=["re:.*mlp.gate$"]), "a.mlp.gate", "a.mlp.gate_proj"),
        (compressed(targets=["re:.*mlp"]), Q, DOWN),
    ],
)
def test_each_kind_of_skip_list(settings, skipped, kept):
    patterns = stored(settings).skip
    assert any(re.fullmatch(pattern, skipped) for pattern in patterns)
    assert not any(re.fullmatch(pattern, kept) for pattern in patterns)


def test_a_skip_list_holds_only_for_the_stored_format(assessed, folder):
    model = folder(quantization_config=compressed(ignore=[DOWN]))
    kept, converted = assessed(f"{model} device=cpu"), assessed(f"{model} device=cpu quant=fp8")
    assert converted.plan.quantization.skip == ()
    assert kept.memory.weight_bytes - converted.memory.weight_bytes == 256 * (3 * 512 - 4)


def test_parts_of_one_gemm_must_agree(refused, folder):
    refusal = refused(f"{folder(quantization_config=compressed(ignore=[Q]))} device=cpu")
    assert f"but not {Q}" in str(refusal) and refusal.alternatives


def test_modelopt_is_found_in_its_own_file(assessed, folder, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    assert assessed(f"{folder()} device=cpu").plan.quantization.name == "fp8"


def test_undeclared_int8_is_found_in_the_tensors(assessed, refused, folder):
    tensors = {f"{Q}.weight": "int8", f"{Q}.weight_scale": "float32", f"{DOWN}.weight": "float16"}
    quantization = assessed(folder(tensors)).plan.quantization
    assert (quantization.name, quantization.skip) == ("w8a8_int8", (re.escape(DOWN),))
    static = assessed(folder(tensors | {f"{Q}.input_scale": "float32"})).plan
    assert "static" in static.reasons["quant"] and static.quantization.target != quantization.target
    assert "weight_scale" in str(refused(folder({f"{Q}.weight": "int8"})))
