"""Presets keep the publisher's spelling of a config, which transformers changes when it saves."""

import copy
import json

import pytest
import torch

from framework.checkpoint import Header
from framework.config.compose import compose
from framework.config.library import Library
from framework.planner.manifest.headers import _Headers
from framework.planner.planning import check
from framework.planner.source import find_source
from framework.planner.storage import Storage
from tests.quant.support import assert_runs_as, edited, start
from tests.support.checkpoints import BASE, FAMILIES, model_class, randomize, wrapper

# A preset lists the keys of its wrapper and of its decoder together.
DECODERS = {
    "deepseek_v2": {"q_lora_rank": None},  # V2-Lite's preset leaves its nulls out
    "gemma4": {"model_type": "gemma4_text"},
    "glm5_next": {key: FAMILIES["glm5_next"][key] for key in ("model_type", "wrapper")},
    "llama4": {"model_type": "llama4_text"},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    "qwen4_exp": {key: FAMILIES["qwen4_exp"][key] for key in ("model_type", "wrapper")},
    "mistral3": {"model_type": "ministral3"} | wrapper("mistral3", tie_word_embeddings=False),
    "kimi_k25": {"model_type": "deepseek_v3", "wrapper": FAMILIES["kimi_k25"]["wrapper"]},
    "minimax_m3_vl": {key: FAMILIES["minimax_m3_vl"][key] for key in ("model_type", "wrapper")},
    "muse_glimmer": {key: FAMILIES["muse_glimmer"][key] for key in ("model_type", "wrapper")},
}
WIDTHS = ("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size")
SMALL = {
    **dict.fromkeys((*WIDTHS, "hidden_size", "q_lora_rank", "kv_lora_rank"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size"), 20),
    **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads"), 4),
    "num_global_key_value_heads": 1,
    "num_hidden_layers": 6,
    "index_topk": 12,
    "indexer_budget": 12,
    "indexer_n_heads": 20,
    "ngram_vocab_size_base": 50,
}
TOKENS = {key: BASE[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
QUICK = [
    *("gpt_oss_20b", "gemma4_26b_a4b", "devstral_small_2", "kimi_k2_5", "llama4_scout"),
    *("minimax_m2_7", "mimo_v2_flash", "muse_glimmer_30b", "glm5_2", "minimax_m3"),
    "glm5_3_flash",
    "hy4_preview",
    "qwen3_8_flash_next",
]


def transformers_model(values):
    from transformers import AutoConfig

    settings = copy.deepcopy(values | DECODERS.get(values["model_type"], {}))
    for key in ("quantization_config", "text_config", "dtype", "vision_config"):
        settings.pop(key, None)
    if outer := settings.pop("wrapper", None):
        settings = outer | {"text_config": settings}
    config = AutoConfig.for_model(**settings)
    return model_class(config).from_config(config)


@pytest.mark.parametrize("preset", QUICK)
def test_a_small_model_in_the_publishers_spelling_matches_transformers(preset, tmp_path):
    values = dict(compose([f"model={preset}"]).model.preset.config) | TOKENS | {"pad_token_id": 0}
    values |= {key: size for key, size in SMALL.items() if key in values}
    for key in ("quantization_config", "vision_config"):
        values.pop(key, None)
    if preset == "mimo_v2_flash":  # transformers knows only the published ratio
        values["num_key_value_heads"] = 2
    if preset == "minimax_m3":
        values |= {"dense_intermediate_size": 64, "shared_intermediate_size": 64}
        values["moe_layer_freq"] = list(values["moe_layer_freq"])[:6]
        sparse = {"sparse_block_size": 4, "sparse_topk_blocks": 3}
        sparse["sparse_attention_freq"] = values["moe_layer_freq"]
        values["sparse_attention_config"] = dict(values["sparse_attention_config"]) | sparse
    if preset == "glm5_3_flash":
        values["linear_attn_config"] = values["linear_attn_config"] | {"num_heads": 2}
    randomize(transformers_model(values), preset).save_pretrained(theirs := tmp_path / "theirs")
    with edited(theirs, ours := tmp_path / "ours"):
        (ours / "config.json").write_text(json.dumps(values))
    assert_runs_as(start(ours, "dtype=float32"), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("preset", Library().options("model"))
def test_the_tensors_are_those_that_transformers_saves(preset):
    from transformers.core_model_loading import revert_weight_conversion

    config = compose([f"model={preset}", "model.images=false"])
    with torch.device("meta"):
        model = transformers_model(dict(config.model.preset.config))
        saved = revert_weight_conversion(model, model.state_dict())
    headers = [
        (name, Header("BF16" if t.is_floating_point() else "I64", tuple(t.shape)), preset)
        for name, t in saved.items()
    ]
    architecture = find_source(config, trust_preset=True).architecture
    assert _Headers(architecture, headers, Storage()).has("model.embed_tokens.weight")


@pytest.mark.parametrize("recipe", ["gpt_oss_120b_h100", "gemma4_31b_h100"])
def test_one_h100_holds_a_whole_context_by_freeing_window_pages(recipe):
    assessment = check(compose([f"recipe={recipe}"]))
    plan, pool = assessment.plan, assessment.memory.pool_tokens
    assert (plan.parallel.ranks, assessment.hardware.name) == (1, "H100 80GB HBM3")
    assert plan.max_len == assessment.source.architecture.max_positions
    needed = plan.cache.pool_tokens_for(plan.max_len, plan.scheduler.max_batch_tokens)
    assert needed <= min(pool, 0.55 * plan.max_len)  # half of the layers or more have a window
