"""Mistral: Llama with an optional sliding window, in all layers or in some."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig
from model_zoo import llama


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: ModelConfig, layer: int) -> Attention:
    window = config.get("sliding_window") if llama.slides(config, layer, usual=True) else None
    return replace(llama.attention(config, layer), window=window)
