"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig
from model_zoo import llama


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: ModelConfig, layer: int) -> Attention:
    plain = llama.attention(config, layer)
    return replace(plain, qkv_bias=True, output_bias=False, window=window(config, layer))


def window(config: ModelConfig, layer: int) -> int | None:
    if not (config.get("use_sliding_window") and config.get("sliding_window")):
        return None
    slides = llama.slides(config, layer, usual=layer >= config.get("max_window_layers", 28))
    return config.size("sliding_window") if slides else None
