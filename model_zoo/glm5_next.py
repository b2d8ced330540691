"""GLM-5.3-Flash, for text: KDA and sparse MLA take turns, over DeepSeek V4's residual streams."""

from dataclasses import replace

from framework.architecture import (
    Architecture,
    KimiDelta,
    MeanOfStreams,
    Mlp,
    ModelConfig,
    Moe,
    PooledAttention,
    PooledIndexer,
    Rope,
)
from model_zoo import deepseek, deepseek_v4, deepseek_v32, llama

IS_RECURRENT = {"linear_attention": True} | dict.fromkeys(
    ("full_attention", *deepseek_v32.LAYER_TYPES), False
)
RENAMES = (
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".forget_gate.", "."),
    ("_compress_gate", "_compress_gate.weight"),  # a matrix, though it is stored under no module
)


def describe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, norm_topk_prob=True)
    config.require(
        mhc=True,
        mla_use_nope=True,
        qk_rope_head_dim=0,
        attention_bias=False,
        hidden_act="silu",
        swiglu_limit=10.0,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_router_dtype="float32",
        index_kpool_compress=True,
        index_kpool_always_select_tail=True,
        index_topk_freq=1,
        index_topk_pattern=None,
    )
    config.ignore("indexer_rope_interleave", "index_share_for_mtp_iteration", "base_model_ep_plan")
    layers = range(config.size("num_hidden_layers"))
    config.by_layer("indexer_types", {"full": True}, ["full"] * len(layers))
    usual = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in layers]
    recurrent = config.by_layer("layer_types", IS_RECURRENT, usual)
    dense = deepseek_v32.is_dense(config)
    blocks = []
    for layer in layers:
        prefix = f"model.layers.{layer}"
        mixer = (recurrence if recurrent[layer] else attention)(config, f"{prefix}.self_attn")
        feed_forward = (mlp if dense[layer] else experts)(config, f"{prefix}.mlp")
        blocks += [
            deepseek_v4.block(config, f"{prefix}.input_layernorm", mixer, f"{prefix}.hc_attn"),
            deepseek_v4.block(
                config, f"{prefix}.post_attention_layernorm", feed_forward, f"{prefix}.hc_ffn"
            ),
        ]
    drafts = range(len(layers), len(layers) + (config.get("num_nextn_predict_layers") or 1))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        blocks=tuple(blocks),
        final_connection=MeanOfStreams(streams=config.size("hc_mult", default=4)),
        final_norm=llama.norm(config, "model.norm"),
        tied_head=bool(config.get("tie_word_embeddings")),
        unused=(r"(model\.)?visual\..*", *(rf"model\.layers\.{layer}\..*" for layer in drafts)),
        renames=RENAMES,
    )


def recurrence(config: ModelConfig, name: str) -> KimiDelta:
    """The publisher nests these keys, and transformers also saves them flat."""
    nested = config.section("linear_attn_config")
    heads, dim, taps = (
        nested.size(inner, default=config.size(flat, default=usual))
        for inner, flat, usual in (
            ("num_heads", "linear_num_heads", 64),
            ("head_dim", "linear_head_dim", 128),
            ("short_conv_kernel_size", "linear_conv_kernel_dim", 4),
        )
    )
    nested.require(safe_gate=True)
    floor = nested.number("gate_lower_bound", config.number("linear_lower_bound", 0))
    if floor >= 0:
        config.refuse("linear_lower_bound", "negative, here or as linear_attn_config's bound")
    return KimiDelta(
        name=name,
        hidden=config.size("hidden_size"),
        heads=heads,
        key_heads=heads,
        key_dim=dim,
        value_dim=dim,
        taps=taps,
        norm_eps=llama.norm_eps(config),
        floor=floor,
    )


def attention(config: ModelConfig, name: str) -> PooledAttention:
    group, budget = config.size("index_kpool", default=16), config.size("index_topk")
    if group not in (2, 4, 8, 16) or budget % group:
        config.refuse("index_kpool", "2, 4, 8 or 16, and a divisor of index_topk")
    hidden, rank, dim = map(config.size, ("hidden_size", "q_lora_rank", "qk_nope_head_dim"))
    return PooledAttention(
        name=name,
        hidden=hidden,
        heads=config.size("num_attention_heads"),
        query_rank=rank,
        latent_dim=config.size("kv_lora_rank"),
        plain_dim=dim,
        rope_dim=0,
        value_dim=config.size("v_head_dim"),
        scale=dim**-0.5,
        rope=Rope.none(config),
        norm_eps=llama.norm_eps(config),
        indexer=PooledIndexer(
            name=f"{name}.indexer",
            hidden=hidden,
            query_rank=rank,
            heads=config.size("index_n_heads"),
            head_dim=config.size("index_head_dim"),
            norm_eps=deepseek_v32.INDEX_NORM_EPS,
            group=group,
            top_k=budget // group,
        ),
    )


def mlp(config: ModelConfig, name: str) -> Mlp:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    return Mlp(name=name, hidden=hidden, width=width, activation="clamped_silu")


def experts(config: ModelConfig, name: str) -> Moe:
    width, shared = config.size("moe_intermediate_size"), mlp(config, f"{name}.shared_experts")
    return Moe(
        activation="clamped_silu",
        name=name,
        hidden=shared.hidden,
        width=width,
        experts=config.size("n_routed_experts"),
        routing=deepseek.routing(config.with_defaults(routed_scaling_factor=2.5)),
        correction_bias=True,
        shared=replace(shared, width=width * config.size("n_shared_experts", default=1)),
    )
