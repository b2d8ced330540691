"""MiniMax M3's decoder: block-sparse attention, Gemma's norms and gpt-oss's clamped SwiGLU."""

from dataclasses import replace

from framework.architecture import (
    Architecture,
    Attention,
    BlockSparseAttention,
    Mlp,
    ModelConfig,
    Moe,
    Routing,
)
from model_zoo import llama

DEFAULTS = {"head_dim": 128, "rope_theta": 5e6}
FIXED = {
    **dict.fromkeys(("use_gemma_norm", "use_qk_norm", "use_routing_bias"), True),
    **dict.fromkeys(("attention_output_gate", "attention_bias"), False),
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "n_shared_experts": 1,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
# transformers' keys, and the publisher's in `sparse_attention_config`, which take precedence.
INDEX_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}
IS_INDEXED = {"indexed_attention": True, "full_attention": False}
IS_INDEXED |= {"minimax_m3_sparse": True}  # as transformers saved it before 5.26
FLAGS = {0: False, 1: True}
UNUSED = (
    r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)\..*",
    r"(.*\.)?mtp\..*",
)
UNUSED_KEYS = (
    *("image_grid_pinpoints", "image_seq_length", "img_token_compression_config"),
    *("merged_hidden_size", "multimodal_projector_bias", "process_image_mode"),
    *("projector_hidden_act", "projector_hidden_size", "video_token_index"),
    *("num_mtp_modules", "num_reward_heads"),
)


def describe(config: ModelConfig) -> Architecture:
    config.require(**FIXED)
    config.ignore(*UNUSED_KEYS)
    config.choice("hidden_act", dict.fromkeys(("swigluoai", "silu")), "silu")  # both are clamped
    plain = llama.decoder(_flattened(config.with_defaults(**DEFAULTS)), attention, feed_forward)
    return replace(
        plain,
        blocks=tuple(replace(b, norm=b.norm and replace(b.norm, offset=1.0)) for b in plain.blocks),
        final_norm=plain.final_norm and replace(plain.final_norm, offset=1.0),
        unused=UNUSED,
        renames=(("moe.e_score", "moe.gate.e_score"),),
    )


def _flattened(config: ModelConfig) -> ModelConfig:
    """With the publisher's sparse settings under transformers' keys."""
    layers = config.size("num_hidden_layers")
    sparse = config.section("sparse_attention_config").with_values(num_hidden_layers=layers)
    sparse.require(use_sparse_attention=True, sparse_score_type="max", sparse_init_block=0)
    if sparse.get("sparse_attention_freq") is None and "layer_types" not in config.values:
        config.refuse("sparse_attention_config", "given with sparse_attention_freq, or layer_types")
    indexed = sparse.by_layer("sparse_attention_freq", FLAGS, [0] * layers)
    keys_only = sparse.by_layer("sparse_disable_index_value", FLAGS, [1] * layers)
    if any(has and not only for has, only in zip(indexed, keys_only, strict=True)):
        sparse.refuse("sparse_disable_index_value", "1 for every sparse layer")
    kinds = ["indexed_attention" if each else "full_attention" for each in indexed]
    given = {ours: sparse.get(key) for ours, key in INDEX_KEYS.items() if key in sparse.values}
    return config.with_defaults(layer_types=kinds).with_values(**given)


def attention(config: ModelConfig, layer: int) -> Attention:
    eps = llama.norm_eps(config)
    dense = replace(llama.attention(config, layer), qk_norm_eps=eps, qk_norm_offset=1.0)
    rotated = 2 * len(dense.rope.frequencies)
    if config.size("rotary_dim", default=rotated) != rotated:
        config.refuse("rotary_dim", f"{rotated}, as partial_rotary_factor says")
    if not config.by_layer("layer_types", IS_INDEXED, ())[layer]:
        config.ignore(*INDEX_KEYS)
        return dense
    if config.size("index_n_heads", default=4) != dense.kv_heads:
        config.refuse("index_n_heads", f"{dense.kv_heads}, one for each KV head")
    if (index_dim := config.size("index_head_dim", default=128)) < rotated:
        config.refuse("index_head_dim", f"at least the {rotated} channels that rotate")
    top, local = config.size("index_topk_blocks", default=16), config.get("index_local_blocks", 1)
    if type(local) is not int or not 0 <= local <= top:
        config.refuse("index_local_blocks", f"a whole number from 0 to the {top} blocks chosen")
    return BlockSparseAttention(
        **vars(dense),
        index_dim=index_dim,
        index_norm_eps=eps,
        block=config.size("index_block_size", default=128),
        top_blocks=top,
        local_blocks=local,
    )


def feed_forward(config: ModelConfig, layer: int) -> Mlp | Moe:
    hidden, prefix = config.size("hidden_size"), f"model.layers.{layer}"

    def mlp(name: str, width: int) -> Mlp:
        return Mlp(name=name, hidden=hidden, width=width, activation="clamped_swiglu")

    every = [1] * config.size("num_hidden_layers")
    kinds = config.by_layer("moe_layer_freq", {0: "dense", 1: "sparse"}, every)
    dense_width = config.size("dense_intermediate_size", default=12288)
    if config.by_layer("mlp_layer_types", {"dense": True, "sparse": False}, kinds)[layer]:
        return mlp(f"{prefix}.mlp", dense_width)
    name = f"{prefix}.block_sparse_moe"
    return Moe(
        name=name,
        hidden=hidden,
        width=config.size("intermediate_size"),
        experts=config.size("num_local_experts"),
        activation="clamped_swiglu",
        routing=Routing(
            top_k=config.size("num_experts_per_tok"),
            scores="sigmoid",
            normalize=True,
            scale=config.number("routed_scaling_factor", 2.0),
        ),
        correction_bias=True,
        shared=mlp(f"{name}.shared_experts", config.size("shared_intermediate_size", default=3072)),
        parts=("w1", "w3", "w2"),
    )
