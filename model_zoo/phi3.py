"""Phi-3 and Phi-4: Mistral with its projections stored fused."""

from framework.architecture import (
    Architecture,
    Attention,
    FusedAttention,
    FusedMlp,
    Mlp,
    ModelConfig,
)
from model_zoo import llama, mixtral


def describe(config: ModelConfig) -> Architecture:
    config.require(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    config.ignore("full_attn_mod", "interpolate_factor")
    return llama.decoder(config.with_defaults(rms_norm_eps=1e-5), attention, mlp)


def attention(config: ModelConfig, layer: int) -> Attention:
    if (rope := config.get("rope_scaling", {})).get("long_factor"):  # older configs call it yarn
        config = config.with_values(rope_scaling=rope | {"rope_type": "longrope"})
    return FusedAttention(**vars(mixtral.attention(config, layer)))


def mlp(config: ModelConfig, layer: int) -> Mlp:
    return FusedMlp(**vars(llama.mlp(config, layer)))
