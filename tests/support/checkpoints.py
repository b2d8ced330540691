"""Tiny random checkpoints of every family, written by transformers itself.

The weights are large enough that attention is peaked and routers are decisive: a wrong rope,
scale or routing rule moves logprobs far beyond any tolerance in the tests.
"""

import json
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
BOS, EOS = "<|bos|>", "<|eos|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK = EXPERTS | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
# With fewer index heads, many keys would score exactly 0, and ties may fall either way.
DSA = DEEPSEEK | {"q_lora_rank": 128, "index_topk": 12, "index_n_heads": 20, "index_head_dim": 32}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
SHARED_EXPERT = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 128}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET
    | SHARED_EXPERT
    | {"linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 40},
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": 5,
        "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"],
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "time_step_min": 1e-9,
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 256,
        "routed_scaling_factor": 2.5,
    },
}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = {"head_dim": 32, "sliding_window": 20, "layer_types": [SLIDING, FULL]}
GEMMA4 = WINDOWS | {"model_type": "gemma4_text", "global_head_dim": 64, "pad_token_id": 0}
GROWING_QUERIES = YARN | {"original_max_position_embeddings": 16, "factor": 128.0}
GROWING_QUERIES |= {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
CLAMPED = ("deepseek_v4", "glm5_next", "hy_v4")  # their weights must reach the clamps
GLM_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "projection_intermediate_size": 32}


def wrapper(model_type, tower=None, **settings):
    """For a row or a change: its decoder is nested in a model of this type, beside a tower."""
    outer = {"model_type": model_type, "vision_config": TOWER | (tower or {})}
    return {"wrapper": outer | settings}


# A row's name is its `model_type`, unless it gives one.
FAMILIES = HYBRIDS | {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen2": {
        "num_attention_heads": 6,
        "hidden_size": 192,
        "tie_word_embeddings": True,
        "rope_parameters": YARN,
    },
    "qwen3": {"head_dim": 64},
    "qwen3_moe": EXPERTS | {"head_dim": 32, "num_experts": 8, "norm_topk_prob": True},
    "granitemoe": {
        "intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "deepseek_v2": DEEPSEEK
    | {
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 2.0,
    },
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 128, "n_shared_experts": 1, "routed_scaling_factor": 2.5},
    "deepseek_v32": DSA | {"num_hidden_layers": 2},
    "deepseek_v4": EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "num_key_value_heads": 1,
        "head_dim": 64,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "sliding_window": 20,
        "index_topk": 5,
        "index_n_heads": 20,
        "index_head_dim": 32,
        "n_routed_experts": 6,
        "hc_sinkhorn_iters": 3,
        "rope_parameters": YARN,
    },
    "glm_moe_dsa": DSA
    | {"indexer_types": ["full", "shared", "full"], "v_head_dim": 64, "n_group": 1, "topk_group": 1}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "glm5_next": EXPERTS
    | {
        "model_type": "glm5_next_text",
        "layer_types": ["linear_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "num_key_value_heads": 4,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "linear_lower_bound": -1.0,
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
        "index_topk": 12,
        "index_kpool": 4,
        "index_n_heads": 20,
        "index_head_dim": 32,
        "n_routed_experts": 6,
        "hc_sinkhorn_iters": 3,
    }
    | wrapper("glm5_next", GLM_TOWER),
    "hy_v4": DSA
    | {"indexer_types": ["full", "shared", "full"], "v_head_dim": 64, "n_group": 1, "topk_group": 1}
    | {"n_routed_experts": 6, "hc_magnitude": 1.5, "hc_eps": 0.01, "rms_norm_eps": 0.01}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen4_exp": DELTA_NET
    | SHARED_EXPERT
    | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "hc_lowrank": 24}
    | {"indexer_n_heads": 20, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [1], "ple_embed_dim": 120, "heads_per_ngram": 3}
    | {"ngram_vocab_size_base": 100, "split_ngram_parts": 4}
    | {"make_ngram_vocab_size_divisible_by": 4}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
    | wrapper("qwen4_exp", {"depth": 1, "num_heads": 2, "out_hidden_size": 128}),
    "mistral": {"sliding_window": 24},
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 256},
    "glm4_moe": EXPERTS
    | {
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.5,
    },
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 24,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3_text": WINDOWS
    | {
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        },
    },
    "gemma4_moe": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 6.0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
    },
    "gemma4_dense": GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "gemma4_small": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gpt_oss": WINDOWS
    | {
        "intermediate_size": 128,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "ministral3": {"head_dim": 32, "rope_parameters": GROWING_QUERIES},
    "mistral4": DEEPSEEK
    | {"num_hidden_layers": 2, "q_lora_rank": 128, "rope_parameters": GROWING_QUERIES}
    | wrapper("mistral3", {"head_dim": 16}, tie_word_embeddings=False),
    "phi3": {"sliding_window": 24, "partial_rotary_factor": 0.75},
    "kimi_k25": DEEPSEEK
    | {"model_type": "deepseek_v3", "num_hidden_layers": 2, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 128}
    | wrapper("kimi_k25", projection_hidden_size=32, tie_word_embeddings=False),
    "minimax_m2": {
        "head_dim": 32,
        "intermediate_size": 128,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
        },
    },
    # A token reads three blocks of 6, which no page holds a whole number of.
    "minimax_m3_vl": {"model_type": "minimax_m3_vl_text", "num_hidden_layers": 3, "head_dim": 128}
    | {"layer_types": ["indexed_attention", FULL, "indexed_attention"], "index_n_heads": 2}
    | {"index_head_dim": 96, "index_block_size": 6, "index_topk_blocks": 3}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "dense_intermediate_size": 256}
    | {"intermediate_size": 128, "shared_intermediate_size": 128}
    | {"num_local_experts": 6, "num_experts_per_tok": 2}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
    | wrapper("minimax_m3_vl", projector_hidden_size=32),
    "mimo_v2_flash": WINDOWS
    | EXPERTS
    | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "n_routed_experts": 6},
    "muse_glimmer": WINDOWS
    | {"model_type": "muse_glimmer_text", "qk_scale_factor": 1.7, "post_norm_eps": 0.05}
    | {"output_multiplier": 0.8, "final_logit_softcapping": 6.0}
    | wrapper("muse_glimmer", out_hidden_size=128, projector_hidden_size=32),
    "llama4_text": {
        "head_dim": 32,
        "intermediate_size": 128,
        "intermediate_size_mlp": 256,
        "num_local_experts": 4,
        "moe_layers": [0],
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 20,
        "floor_scale": 12,
        "attn_scale": 0.4,
        "rope_parameters": LLAMA3_ROPE,
    },
}


def model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "text_config" in vars(config) else AutoModelForCausalLM


def random_model(family, **changes):
    from transformers import AutoConfig

    settings = json.loads(json.dumps({"model_type": family} | BASE | FAMILIES[family] | changes))
    if outer := settings.pop("wrapper", None):
        settings = outer | {"text_config": settings}
    config = AutoConfig.for_model(**settings)
    return randomize(model_class(config).from_config(config, attn_implementation="eager"), family)


def randomize(model, family):
    generator = torch.Generator().manual_seed(sum(family.encode()))
    # To its norms' weights.
    adds_one = family.startswith(
        ("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4", "minimax_m3")
    )
    tied = getattr(model.config, "tie_word_embeddings", False)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):  # some heads remember for hundreds of tokens
            tensor.copy_(0.7 * noise - 2)
        elif name.endswith("tid2eid"):  # some rows name an expert twice
            tensor.random_(model.config.n_routed_experts, generator=generator)
        elif not tensor.is_floating_point():  # the parameters of a hash
            continue
        elif name.endswith(("position_bias", "_ape")):
            tensor.copy_(noise)
        elif family.startswith(CLAMPED) and re.search(r"mlp\..*_proj", name):
            tensor.copy_(noise * (0.005 if "down" in name else 0.5))
        elif name.endswith("bias"):
            tensor.copy_(0.2 * noise)
        elif family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.copy_(0.1 * noise + 0.5)  # nothing else scales its scores
        elif name.endswith("sinks"):
            tensor.copy_(noise + 3)
        elif family.startswith("gpt_oss") and name.endswith("_proj"):  # both clamps are reached
            tensor.copy_(noise * (0.4 if "gate_up" in name else 0.01))
        elif family.startswith("minimax_m3") and "mlp" in name and "_proj" in name:  # likewise
            tensor.copy_(noise * (0.4 if "gate_up" in name else 0.005))
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise + (not adds_one or "linear_attn" in name))
        elif "embed" in name and not tied:
            tensor.copy_(noise * (3 if family == "muse_glimmer" else 1))  # it norms them
        else:
            gain = 1.5 if any(part in name for part in ("q_", "k_proj", "lm_head")) else 1.0
            tensor.copy_(noise * gain * tensor.shape[-1] ** -0.5)
    return model.eval()


def write_tokenizer(folder):
    """Bytes, after two special tokens, and then unused words to fill the vocabulary."""
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(VOCABULARY - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(family, folder, *, stacked=False, **changes):
    """`stacked` keeps transformers' in-memory names; `changes` are config fields."""
    folder = Path(folder)
    random_model(family, **changes).save_pretrained(folder, save_original_format=not stacked)
    write_tokenizer(folder)
    return folder
