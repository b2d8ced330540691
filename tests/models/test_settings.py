"""F37 and F38: a setting that changes the arithmetic is honoured, or refused by name."""

import json

import pytest
import torch

from framework.config.compose import compose
from framework.config.library import Library
from framework.errors import CheckpointError, ConfigError
from framework.planner.planning import check
from tests.quant.support import PROMPT, assert_runs_as, edited, logprobs, start
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.engine import plan_for, reference_model


def test_mistrals_layer_types_choose_its_windows(checkpoints, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    with edited(checkpoints("mistral"), tmp_path, layer_types=kinds):
        pass
    assert_runs_as(start(tmp_path), tmp_path)
    assert not torch.allclose(logprobs(start(tmp_path)), logprobs(start(checkpoints("mistral"))))


@pytest.mark.parametrize("family", ["gemma2", "mistral", "qwen3"])
def test_an_unknown_kind_of_layer_is_not_taken_for_full_attention(checkpoints, family):
    def windows(second):
        keys = f"layer_types:[sliding_attention,{second}],use_sliding_window:true,sliding_window:9"
        plan = plan_for(checkpoints(family), f"model.config_overrides={{{keys}}}")
        return [layer.window for layer in plan.checkpoint.architecture().attentions]

    assert windows("full_attention") == [9, None]
    with pytest.raises(ConfigError, match="a list of sliding_attention or full_attention"):
        windows("chunked_attention")


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("deepseek_v32", "deepseek_sparse_attention"),
        ("glm_moe_dsa", "deepseek_sparse_attention"),
        ("glm5_next", "deepseek_sparse_attention"),
        ("hy_v4", "deepseek_sparse_attention"),
        ("qwen4_exp", "qwen_sparse_attention"),
        ("minimax_m3_vl", "minimax_m3_sparse"),
    ],
)
def test_a_sparse_layer_may_have_its_older_name(checkpoints, tmp_path, family, older):
    config = (checkpoints(family) / "config.json").read_text()
    assert '"indexed_attention"' in config
    with edited(checkpoints(family), tmp_path):
        (tmp_path / "config.json").write_text(config.replace("indexed_attention", older))
    assert torch.equal(logprobs(start(tmp_path)), logprobs(start(checkpoints(family))))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("is_causal=false", "is_causal=False"),
        ("rope_parameters={full_attention:{rope_theta:5.0}}", "one set of parameters"),
    ],
)
def test_what_cannot_be_honoured_is_refused(checkpoints, override, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_for(checkpoints("qwen3"), f"model.config_overrides.{override}")


def test_an_override_of_rope_theta_reaches_rope_parameters(checkpoints, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 77.0}
    with edited(checkpoints("qwen3"), tmp_path, rope_parameters=rope):
        pass
    assert_runs_as(start(checkpoints("qwen3"), "model.config_overrides.rope_theta=77.0"), tmp_path)


@pytest.mark.parametrize("scheme", ["linear", "dynamic"])
def test_rope_scaling_extends_the_context(tmp_path, scheme):
    rope = {"rope_type": scheme, "factor": 4.0, "rope_theta": 1e4}
    write_checkpoint("qwen3", tmp_path, rope_parameters=rope, max_position_embeddings=20)
    # transformers stretches a dynamic rope for the prompt's length; one more position is sampled.
    engine = start(tmp_path, f"model.max_len={len(PROMPT)}")
    assert_runs_as(engine, tmp_path)
    assert any("Dynamic rope" in note for note in engine.plan.notes) == (scheme == "dynamic")
    with pytest.raises(ConfigError, match=r"use model\.max_len=80"):
        plan_for(tmp_path, "model.max_len=81")


def test_a_stored_head_must_be_the_embedding_that_it_is_tied_to(checkpoints, tmp_path):
    with edited(checkpoints("qwen2"), tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].bfloat16()
    assert_runs_as(start(tmp_path), checkpoints("qwen2"))
    with edited(checkpoints("qwen2"), tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight .* differs from the embedding"):
        start(tmp_path)
    assert_runs_as(start(tmp_path, "model.config_overrides.tie_word_embeddings=false"), tmp_path)


def test_only_unknown_keys_are_named(checkpoints):
    for family in FAMILIES:
        assert plan_for(checkpoints(family)).notes == (), family
    for preset in Library().options("model"):
        plan = check(compose([f"model={preset}", "hardware=b200", "pp=16", "tp=1"])).plan
        assert not any("config.json" in note for note in plan.notes), preset
    no_draft = "model.config_overrides={mtp_num_hidden_layers:0,mtp_use_dedicated_embeddings:true}"
    assert plan_for(checkpoints("qwen3_5_text"), no_draft).notes == ()
    (note,) = plan_for(checkpoints("llama"), "model.config_overrides.clip_qkv=8").notes
    assert "config.json sets clip_qkv" in note


@pytest.mark.parametrize("family", ["gemma2", "granitemoe"])
def test_f38_given_embeddings_are_scaled_as_transformers_does(checkpoints, family):
    model, embeddings = reference_model(checkpoints(family)), torch.randn(9, 128)
    request = {"prompt": [0] * 9, "embeddings": embeddings.numpy().tobytes(), "max_tokens": 0}
    (result,) = start(checkpoints(family)).run(request | {"pooling": "last"})
    with torch.no_grad():
        expected = model.model(inputs_embeds=embeddings[None]).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(result.first("pooled")), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "language_model.model.", "backbone.", ""]
)
def test_a_nested_decoder_is_found(checkpoints, tmp_path, prefix):
    with edited(checkpoints("qwen2"), tmp_path) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
    inner = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", "text_config": inner}))
    assert_runs_as(start(tmp_path), checkpoints("qwen2"))
