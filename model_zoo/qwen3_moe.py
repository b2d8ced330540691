"""Qwen3-MoE: Qwen3 with softmax-routed experts."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, Mlp, ModelConfig, Moe, Routing
from model_zoo import llama, qwen3


def describe(config: ModelConfig) -> Architecture:
    return llama.decoder(config, attention, feed_forward)


def attention(config: ModelConfig, layer: int) -> Attention:
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    return replace(qwen3.attention(config, layer), window=window)


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    period = config.size("decoder_sparse_step", default=1)
    if layer in config.get("mlp_only_layers", ()) or (layer + 1) % period:
        return llama.mlp(config, layer)
    return Moe(
        name=f"model.layers.{layer}.mlp",
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
        experts=config.size("num_experts", "num_local_experts"),
        activation=llama.activation(config),
        routing=Routing(
            top_k=config.size("num_experts_per_tok"), normalize=bool(config.get("norm_topk_prob"))
        ),
    )
