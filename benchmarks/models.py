"""The benchmarks' models: a preset's shapes, with changes, in a format."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from framework.config.compose import compose

Config = dict[str, Any]


class Model(NamedTuple):
    preset: str
    quant: str = "none"
    changes: Config = {}
    keep: tuple[str, ...] = ()  # projections that stay in bfloat16
    overrides: tuple[str, ...] = ()  # for serving it


DEEPSEEK_INT8: Config = {
    "quant": "w8a8_int8",
    "keep": ("kv_b_proj",),
    "overrides": ("model=deepseek", "quant=w8a8_int8"),
}
# One rank of tp=8, with 16 of the 61 layers.
ONE_RANK = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 256,
    "intermediate_size": 2304,
    "num_hidden_layers": 16,
    "vocab_size": 32320,
}
# Qwen3-14B's sizes, over those of Qwen3-8B.
QWEN3_14B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 40,
    "num_hidden_layers": 40,
}
MODELS = {
    "v3-rank-int8": Model("deepseek_v3", changes=ONE_RANK, **DEEPSEEK_INT8),
    "lite-int8": Model("deepseek_lite", **DEEPSEEK_INT8),
    "30b-fp8": Model("qwen3_30b_a3b", "fp8_block"),
    "14b-fp8": Model("qwen3_8b", "fp8_block", QWEN3_14B),
    "8b": Model("qwen3_8b"),
    "0.6b": Model("qwen3_0_6b"),
    "8b-int4": Model("qwen3_8b", "w4a16"),
    "35b-fp8": Model("qwen3_5_35b_a3b", "fp8_block"),
    "27b-fp8": Model("qwen3_5_27b", "fp8_block"),
    "oss-20b": Model("gpt_oss_20b"),
}

# Other engines need keys that our presets leave out. These are from the same published configs.
CLASSES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
QWEN3_5_ROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
QWEN3_5_TOKENS = {
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "video_token_id": 248057,
}


def published_config(model: Model) -> Config:
    """A config.json for the generated tokenizer, without an MTP layer."""
    preset = compose([f"model={model.preset}"]).model.preset
    config = preset.config | model.changes | {"bos_token_id": 0, "eos_token_id": 1}
    kind, layers = config["model_type"], range(config["num_hidden_layers"])
    for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"):
        config.pop(key, None)
    if kind == "gpt_oss":
        config["layer_types"] = [("sliding_attention", "full_attention")[i % 2] for i in layers]
        config["quantization_config"]["modules_to_not_convert"].insert(-1, "model.embed_tokens")
    else:
        config.pop("quantization_config", None)
    if kind == "deepseek_v2":
        config.setdefault("q_lora_rank", None)
    if kind.startswith("qwen3_5"):
        config = _nested(config)
    return {"architectures": [CLASSES[kind]], **config}


def _nested(text: Config) -> Config:
    outer = ("model_type", "image_token_id", "tie_word_embeddings", "vision_config")
    whole = {key: text.pop(key) for key in outer}
    whole["vision_config"] |= {"deepstack_visual_indexes": [], "model_type": whole["model_type"]}
    whole["vision_config"]["out_hidden_size"] = text["hidden_size"]
    every, layers = text["full_attention_interval"], range(1, text["num_hidden_layers"] + 1)
    rope = {key: text.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    text |= {
        "model_type": f"{whole['model_type']}_text",
        "layer_types": ["linear_attention" if i % every else "full_attention" for i in layers],
        "rope_parameters": QWEN3_5_ROPE | rope,
    }
    return whole | QWEN3_5_TOKENS | {"text_config": text}
