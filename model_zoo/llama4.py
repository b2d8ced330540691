"""Llama 4: chunked attention between global layers without rope, and one expert a token."""

from dataclasses import replace

from framework.architecture import (
    Architecture,
    Attention,
    Mlp,
    ModelConfig,
    Moe,
    QueryScale,
    Rope,
    Routing,
)
from model_zoo import llama

TOWERS = r"(model\.)?(vision_model|multi_modal_projector)\..*"
CHUNKED = {"chunked_attention": True, "full_attention": False}


def describe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5)
    config.require(num_experts_per_tok=1)
    config.ignore("for_llm_compressor", "floor_scale", "attn_scale")
    return replace(llama.decoder(config, attention, feed_forward), unused=(TOWERS,))


def attention(config: ModelConfig, layer: int) -> Attention:
    period = config.size("no_rope_layer_interval", default=4)
    usual = [int((at + 1) % period > 0) for at in range(config.size("num_hidden_layers"))]
    has_rope = config.by_layer("no_rope_layers", {0: False, 1: True}, usual)  # 1 means a rope
    chunk = config.size("attention_chunk_size", default=0) or None
    kinds = ["chunked_attention" if each else "full_attention" for each in has_rope]
    chunked = config.by_layer("layer_types", CHUNKED, kinds)[layer] and chunk is not None
    plain = replace(
        llama.attention(config, layer), window=chunk if chunked else None, chunked=chunked
    )
    grows = config.get("attn_temperature_tuning", True)
    if not has_rope[layer]:
        period = config.size("floor_scale", default=8192)
        scale = QueryScale(config.number("attn_scale", 0.1), period, shift=1)
        return replace(plain, rope=Rope.none(config), query_scale=scale if grows else None)
    rope = replace(plain.rope, interleaved=True)
    if not config.get("use_qk_norm", True):
        return replace(plain, rope=rope)
    # The norm follows the rotation, so it undoes any gain. Without one, the two commute.
    rope, eps = replace(rope, gain=1.0), llama.norm_eps(config)
    return replace(plain, rope=rope, qk_norm_eps=eps, qk_norm_weights=False)


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    name, mlp = f"model.layers.{layer}.feed_forward", llama.mlp(config, layer)
    step, dense = config.size("interleave_moe_layer_step", default=1), "intermediate_size_mlp"
    config.ignore(dense)
    if layer not in config.get("moe_layers", range(step - 1, layer + 1, step)):
        return replace(mlp, name=name, width=config.size(dense))
    return Moe(
        name=name,
        hidden=mlp.hidden,
        width=mlp.width,
        experts=config.size("num_local_experts"),
        activation=mlp.activation,
        routing=Routing(top_k=1, scores="sigmoid", weighs_inputs=True),
        router_name="router",
        shared=replace(mlp, name=f"{name}.shared_expert"),
        stacked_transposed=True,
    )
