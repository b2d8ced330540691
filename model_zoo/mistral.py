"""Mistral: Llama with an optional sliding window."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig
from model_zoo import llama


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: ModelConfig, layer: int) -> Attention:
    return replace(llama.attention(config, layer), window=config.get("sliding_window"))
