"""Gemma 3: Gemma 2 with norms on queries and keys, and a rope for each kind of layer."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig
from model_zoo import gemma2, llama

# The published configs leave out what equals these.
DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}
TOWERS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"


def describe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    config.require(use_bidirectional_attention=False, attn_logit_softcapping=None)
    config.ignore("mm_tokens_per_image")
    return replace(gemma2.decoder(config, attention), unused=(TOWERS,))


def sliding_layers(config: ModelConfig, period: int) -> list[bool]:
    """Unless `layer_types` says otherwise, the last layer of each period sees everything."""
    layers = range(1, config.size("num_hidden_layers") + 1)
    usual = ["sliding_attention" if layer % period else "full_attention" for layer in layers]
    return config.by_layer("layer_types", llama.SLIDES, usual)


def attention(config: ModelConfig, layer: int) -> Attention:
    slides = sliding_layers(config, config.size("sliding_window_pattern", default=6))[layer]
    local_theta = config.number("rope_local_base_freq", 1e4)
    if slides:
        config = config.with_values(rope_theta=local_theta, rope_scaling=None)
    return replace(
        llama.attention(of_kind(config, slides), layer),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        qk_norm_eps=llama.norm_eps(config),
        qk_norm_offset=1.0,
        window=config.size("sliding_window") if slides else None,
    )


def of_kind(config: ModelConfig, slides: bool) -> ModelConfig:
    """With the `rope_parameters` of one kind of layer."""
    ropes = config.get("rope_parameters", {})
    kind = "sliding_attention" if slides else "full_attention"
    if ropes and kind not in ropes:
        config.refuse("rope_parameters", f"a mapping that has {kind}")
    return config.with_values(rope_parameters=ropes.get(kind))
