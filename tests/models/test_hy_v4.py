"""What Hy4 needs beyond its row in the tests of every family."""

import re

import pytest
import torch
from msgspec import convert
from safetensors.torch import load_file

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.frontend.chat.messages import Chat
from framework.planner.planning import check
from tests.frontend.test_tool_templates import USER, dialect_of
from tests.models.test_sparse_attention import INDEXER, RoundingCache
from tests.parallel.test_shards import rank_model
from tests.quant.support import assert_fp8_cache_rounds, assert_runs_as, edited, logprobs, start
from tests.support.kernels_of import launched_in_graphs

SMALL = "model.config_overrides={num_hidden_layers:3,n_routed_experts:16}"


def planned(overrides):
    return check(compose(f"model=hy4_preview hardware=h200 {overrides}".split()))


@pytest.fixture(scope="module")
def path(checkpoints):
    return checkpoints("hy_v4")


def test_the_sinks_decide_the_answers_of_the_small_model(path, tmp_path):
    with edited(path, tmp_path) as tensors:
        tensors["model.layers.0.self_attn.learnable_sink_param"].fill_(-99)
    assert (logprobs(start(tmp_path)) - logprobs(start(path))).abs().median() > 0.05


def test_an_fp8_cache_rounds_the_latents_and_the_index_keys(path):
    assert_fp8_cache_rounds(path, RoundingCache, INDEXER)


def test_stacked_mxfp8_experts_under_the_publishers_names(path, tmp_path):
    """As in Hy4-preview-FP8, whose prediction layer is skipped."""
    codes, generator = {}, torch.Generator().manual_seed(0)
    with edited(path, plain := tmp_path / "plain") as tensors:
        for name, weight in tensors.items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj", "o_proj.weight")):
                groups = weight.unflatten(-1, (-1, 32))
                exponents = torch.randint(-7, -4, groups.shape[:-1], generator=generator)
                rounded = (groups / 2.0 ** exponents[..., None]).to(torch.float8_e4m3fn)
                groups.copy_(rounded.float() * 2.0 ** exponents[..., None])
                codes |= {name: rounded.flatten(-2), f"{name}_scale": (exponents + 127).byte()}
    kept = ["*_a_proj*", "*_b_proj", "*linear_gate", "*indexer*", "*shared*", "*layers.0.mlp*"]
    settings = {"quant_method": "modelopt", "quant_algo": "MXFP8", "exclude_modules": kept}
    with edited(plain, stored := tmp_path / "stored", quantization_config=settings) as tensors:
        tensors |= codes | {"model.mtp_layers.0.eh_proj.weight": torch.ones(3, 3)}
        for name in list(tensors):
            published = name.replace(".hc_pre", "").replace("_layer.hc", "_layer.hc_pre.hc")
            published = re.sub(r"(mlp.*)linear_gate", r"\1gate_proj", published)
            tensors[published] = tensors.pop(name)
    names = set(load_file(stored / "model.safetensors"))
    assert {
        "model.layers.1.mlp.experts.gate_up_proj_scale",
        "model.layers.1.hc_mlp_layer.hc_pre.hc_fn",
        "model.hc_head.hc_head_fn",
        "model.layers.1.self_attn.linear_gate.weight",
    } < names
    engine = start(stored)
    assert engine.plan.quantization.name == "mxfp8"
    assert_runs_as(engine, plain)


def test_the_gate_may_have_another_format_than_its_attention(path):
    """In a layer without an indexer too, where nothing else wants the plain input."""
    mixed = start(path, "quant=w8a8_int8", "quant.modules.none=[linear_gate]")
    assert 0 < (logprobs(mixed) - logprobs(start(path))).abs()[:12].median() < 0.1


def test_a_rank_of_the_published_model_has_the_planned_bytes():
    assessment = check(compose(["recipe=hy4_preview_h200x8"]))
    assert rank_model(assessment.plan, 7, "meta").nbytes == assessment.memory.weight_bytes
    layers = assessment.source.architecture.attentions
    indexed = [index for index, layer in enumerate(layers) if layer.indexer]
    assert indexed == [0, *range(1, 78, 4)] and assessment.plan.tp == 8
    assert not any("does not read" in note for note in assessment.plan.notes)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attention=flashinfer", "does not implement"),
        ("moe=flashinfer_cutlass", "does not implement the clamped SiLU"),
        ("deterministic=true", "deterministic=true is not implemented"),
        ("lora=triton", "lora=triton is not implemented"),
        ("speculative=mtp", "4 residual streams; use speculative=ngram"),
        ("model.config_overrides.swiglu_limit=7", "swiglu_limit=7; it must be 10.0"),
        ("model.config_overrides.gating_type=headwise", 'it must be "elementwise"'),
        ("model.config_overrides.hc_magnitude=0", "hc_magnitude=0; it must be positive"),
        ("model.config_overrides.indexer_types=[shared,full,full]", "its own indexer"),
        ("model.config_overrides.rope_parameters={rope_type:yarn,factor:4}", "does not scale"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"{SMALL} {override}")


def test_no_step_reads_the_device_or_is_left_out_of_graphs():
    launched = launched_in_graphs(planned(f"{SMALL} model.weights=random").plan)
    assert {"_gate_heads", "_write_streams", "_shortlist"} < launched


@pytest.mark.parametrize(
    ("effort", "thinking"), [(None, "begun"), ("none", "no"), ("low", "begun")]
)
def test_reasoning_effort_takes_the_templates_own_values(effort, thinking):
    dialect = dialect_of("hy_v4")
    variables = dialect.effort_variables(effort) if effort else {}
    chat = convert({"messages": [USER], "chat_template_kwargs": variables}, Chat)
    assert dialect.reasoning.name == "hy_v4"
    assert dialect.reply_format(chat, dialect.render(chat), []).thinking == thinking
