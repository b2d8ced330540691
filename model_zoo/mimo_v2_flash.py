"""MiMo-V2-Flash: short windows with sinks, values narrower than keys, and DeepSeek's routing.

Xiaomi's config.json and the one that transformers saves name most things differently.
"""

from dataclasses import replace

from framework.architecture import Architecture, Attention, Mlp, ModelConfig, Moe
from model_zoo import deepseek, gemma3, llama


def describe(config: ModelConfig) -> Architecture:
    eps = config.number("layernorm_epsilon", 1e-5)
    config = config.with_defaults(rms_norm_eps=eps, partial_rotary_factor=0.334, rope_theta=5e6)
    config.ignore("attention_chunk_size")  # it restates the window
    plain = llama.decoder(config, attention, feed_forward)
    # Everything after the values is linear, so their scale can wait for the residual.
    gains = (config.number("attention_value_scale", 1.0), 1.0)
    return replace(
        plain,
        blocks=tuple(replace(block, gain=gains[at % 2]) for at, block in enumerate(plain.blocks)),
        unused=(r"model\.mtp\..*",),
        renames=(("attention_sink_bias", "sinks"),),
    )


def attention(config: ModelConfig, layer: int) -> Attention:
    layers = range(config.size("num_hidden_layers"))
    usual = [int(at > 0 and (at + 1) % 6 > 0) for at in layers]
    slides = bool(config.by_layer("hybrid_layer_pattern", {0: 0, 1: 1}, usual)[layer])
    slides = llama.slides(config, layer, usual=slides)
    window, sinks = None, config.get("add_full_attention_sink_bias", False)
    own = sliding(config)
    if slides:
        earlier = config.size("sliding_window_size", default=0)  # not counting the token itself
        window = earlier + 1 if earlier else config.size("sliding_window")
        sinks = config.get("add_swa_attention_sink_bias", True)
    own = gemma3.of_kind(own if slides else config, slides)
    plain, value_dim = llama.attention(own, layer), own.size("v_head_dim")
    if value_dim > plain.head_dim:
        config.refuse("v_head_dim", f"at most the head_dim of {plain.head_dim}")
    narrow = value_dim if value_dim < plain.head_dim else None
    plain = replace(plain, deferred_value_gain=config.number("attention_value_scale", 1.0))
    return replace(plain, value_dim=narrow, window=window, sinks=sinks, output_bias=False)


def sliding(config: ModelConfig) -> ModelConfig:
    """As the layers with a window see it."""
    keys = ("num_attention_heads", "head_dim", "v_head_dim")
    kv_heads = 2 * config.size("num_key_value_heads")
    return config.with_values(
        **{key: config.size(f"swa_{key}", key) for key in keys},
        num_key_value_heads=config.size("swa_num_key_value_heads", default=kv_heads),
        rope_theta=config.number("swa_rope_theta", 1e4),
    )


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    usual = [0] + [1] * config.size("num_hidden_layers")
    routed = config.by_layer("moe_layer_freq", {0: 0, 1: 1}, usual)[layer]
    if config.get("mlp_layer_types"):
        routed = config.by_layer("mlp_layer_types", {"dense": 0, "sparse": 1}, ())[layer]
    if not routed:
        return llama.mlp(config, layer)
    return deepseek.feed_forward(config.with_values(moe_layer_freq=None), layer)
