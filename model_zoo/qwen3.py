"""Qwen3: Llama with a norm on each head's query and key."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig
from model_zoo import llama, qwen2


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: ModelConfig, layer: int) -> Attention:
    plain = llama.attention(config, layer)
    return replace(plain, qk_norm_eps=llama.norm_eps(config), window=qwen2.window(config, layer))
