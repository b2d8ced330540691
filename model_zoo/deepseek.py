"""DeepSeek V2, V3 and R1: latent attention, and routed experts beside shared ones."""

from collections.abc import Callable
from dataclasses import replace

from framework.architecture import (
    Architecture,
    Attention,
    Block,
    Draft,
    LatentAttention,
    Mlp,
    ModelConfig,
    Moe,
    Projection,
    Rope,
    Routing,
)
from model_zoo import llama

LATENT_NORM_EPS = 1e-6  # fixed in the reference model, whatever rms_norm_eps says
GROUP_SCORE_TERMS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}


def describe(config: ModelConfig) -> Architecture:
    return with_prediction_layer(config, attention)


def with_prediction_layer(
    config: ModelConfig, attention_of: Callable[[ModelConfig, int], Attention | LatentAttention]
) -> Architecture:
    """Multi-token prediction layers are stored after the model's own. The first one drafts."""
    first, count = config.size("num_hidden_layers"), config.get("num_nextn_predict_layers")
    layers = range(first, first + (count or 1))
    hidden, prefix = config.size("hidden_size"), f"model.layers.{first}"
    draft = Draft(
        embedding_norm=llama.norm(config, f"{prefix}.enorm"),
        state_norm=llama.norm(config, f"{prefix}.hnorm"),
        join=Projection(f"{prefix}.eh_proj", hidden, 2 * hidden, quantizable=False),
        attention_norm=llama.norm(config, f"{prefix}.input_layernorm"),
        attention=attention_of(config, first),
        feed_forward=Block(
            llama.norm(config, f"{prefix}.post_attention_layernorm"), feed_forward(config, first)
        ),
        final_norm=llama.norm(config, f"{prefix}.shared_head.norm"),
        normed_state=True,
        unused=(".*",),  # the model's own tensors
    )
    return replace(
        llama.decoder(config, attention_of, feed_forward),
        unused=tuple(rf"model\.layers\.{layer}\..*" for layer in layers),
        draft=draft if count else None,
    )


def attention(config: ModelConfig, layer: int) -> LatentAttention:
    plain_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    rope = Rope.read(config, rope_dim, interleaved=config.get("rope_interleave", True))
    return LatentAttention(
        name=f"model.layers.{layer}.self_attn",
        hidden=config.size("hidden_size"),
        heads=config.size("num_attention_heads"),
        query_rank=config.size("q_lora_rank", default=0) or None,
        latent_dim=config.size("kv_lora_rank"),
        plain_dim=plain_dim,
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        scale=(plain_dim + rope_dim) ** -0.5 * rope.softmax_gain,
        rope=rope,
        norm_eps=LATENT_NORM_EPS,
        bias=bool(config.get("attention_bias")),
    )


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    dense = llama.mlp(config, layer)
    period = config.size("moe_layer_freq", default=1)
    if layer < config.get("first_k_dense_replace", 0) or layer % period:
        return dense
    width, shared = config.size("moe_intermediate_size"), config.get("n_shared_experts", 0)
    shared_mlp = replace(dense, name=f"{dense.name}.shared_experts", width=width * shared)
    rule = routing(config)
    return Moe(
        name=dense.name,
        hidden=dense.hidden,
        width=width,
        experts=config.size("n_routed_experts", "num_local_experts"),
        activation=dense.activation,
        routing=rule,
        correction_bias=rule.scores == "sigmoid",
        shared=shared_mlp if shared else None,
    )


def routing(config: ModelConfig) -> Routing:
    usual = "greedy" if config.get("model_type") == "deepseek_v2" else "noaux_tc"
    terms = config.choice("topk_method", GROUP_SCORE_TERMS, default=usual)
    return Routing(
        top_k=config.size("num_experts_per_tok"),
        scores="sigmoid" if terms == GROUP_SCORE_TERMS["noaux_tc"] else "softmax",
        normalize=bool(config.get("norm_topk_prob")),
        scale=config.number("routed_scaling_factor", 1.0),
        groups=config.size("n_group", default=1) if terms else 1,
        top_groups=config.size("topk_group", default=1) if terms else 1,
        group_score_terms=terms or 1,
    )
