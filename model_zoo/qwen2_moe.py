"""Qwen2-MoE: Qwen2 with routed experts, and a shared one behind a sigmoid gate."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, Mlp, ModelConfig, Moe
from model_zoo import llama, qwen2, qwen3_moe


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, feed_forward)


def attention(config: ModelConfig, layer: int) -> Attention:
    plain = replace(qwen2.attention(config, layer), qkv_bias=config.get("qkv_bias", True))
    if config.get("use_sliding_window") and not config.get("layer_types"):
        slides = layer % 2 == 0 and layer < config.get("max_window_layers", 28)
        return replace(plain, window=config.get("sliding_window") if slides else None)
    return plain


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    routed = qwen3_moe.feed_forward(config, layer)
    if isinstance(routed, Mlp):
        return routed
    shared = Mlp(
        name=f"{routed.name}.shared_expert",
        hidden=routed.hidden,
        width=config.size("shared_expert_intermediate_size"),
        activation=routed.activation,
    )
    return replace(routed, shared=shared, shared_is_gated=True)
