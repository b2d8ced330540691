"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts, and no more."""

from framework.architecture import (
    Architecture,
    Attention,
    Block,
    Draft,
    LayerSpec,
    Mamba2,
    Mlp,
    ModelConfig,
    Moe,
    Norm,
    Projection,
    Rope,
    Routing,
)
from model_zoo import qwen3_5

# Each kind's letter in a pattern, by its names in a list.
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
LETTERS |= {"moe": "E", "mlp": "-"}
UNREAD = (
    *("chunk_size", "expand", "use_mamba_kernels", "num_logits_to_keep", "num_hidden_layers"),
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    *("rope_theta", "partial_rotary_factor", "norm_eps", "rms_norm_eps", "residual_in_fp32"),
    *("moe_shared_expert_overlap", "n_shared_experts", "mamba_proj_bias", "attention_bias"),
)


def describe(config: ModelConfig) -> Architecture:
    config.ignore(*UNREAD)
    config.require(use_bias=False, mlp_bias=False)
    kinds = enumerate(pattern(config, "layers_block_type", "hybrid_override_pattern", ""))
    drafts = pattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
    has_draft = config.get("num_nextn_predict_layers") and drafts in ("*E", "*-")
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        blocks=tuple(block(config, f"model.layers.{layer}", kind) for layer, kind in kinds),
        final_norm=norm(config, "model.norm_f"),
        tied_head=bool(config.get("tie_word_embeddings")),
        unused=(r"mtp\..*",),
        renames=((".embeddings.", ".embed_tokens."), (".embedding.", ".embed_tokens.")),
        draft=draft(config, drafts[1]) if has_draft else None,
    )


def pattern(config: ModelConfig, list_key: str, text_key: str, default: str) -> str:
    names, text = config.get(list_key), config.get(text_key, default)
    letters = "".join(LETTERS.get(name, "?") for name in names) if names else text
    if not letters or set(letters) - set(LETTERS.values()):
        wanted = f"a list of {', '.join(LETTERS)}" if names else "letters among M*E-"
        config.refuse(list_key if names else text_key, wanted)
    return letters


def block(config: ModelConfig, prefix: str, kind: str) -> Block:
    branch: LayerSpec = {"M": mamba, "*": attention, "E": moe, "-": mlp}[kind](
        config, f"{prefix}.mixer"
    )
    return Block(norm(config, f"{prefix}.norm"), branch, starts_layer=True)


def norm(config: ModelConfig, name: str) -> Norm:
    return Norm(name, config.size("hidden_size"), config.number("layer_norm_epsilon", 1e-5))


def mamba(config: ModelConfig, name: str) -> Mamba2:
    config.choice("mamba_hidden_act", qwen3_5.SILU, default="silu")
    lowest, highest = config.get("time_step_limit", (0, {}))
    if lowest > 0 or (not isinstance(highest, dict) and highest < 1e30):  # a dict spells infinity
        config.refuse("time_step_limit", "[0, Infinity]")
    heads, groups = config.size("mamba_num_heads"), config.size("n_groups", "mamba_n_groups")
    if heads % groups:
        config.refuse("n_groups", f"a divisor of the {heads} Mamba heads")
    return Mamba2(
        name=name,
        hidden=config.size("hidden_size"),
        heads=heads,
        key_heads=groups,
        key_dim=config.size("ssm_state_size"),
        value_dim=config.size("mamba_head_dim"),
        taps=qwen3_5.taps(config, "conv_kernel", "mamba_d_conv"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        state_type=config.choice("mamba_ssm_cache_dtype", qwen3_5.STATE_TYPES, default="float32"),
        convolution_bias=config.get("use_conv_bias", config.get("mamba_conv_bias", True)),
    )


def attention(config: ModelConfig, name: str) -> Attention:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", "attention_head_dim", default=hidden // heads)
    return Attention(
        name=name,
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=Rope.none(config),
    )


def mlp(config: ModelConfig, name: str, width_key: str = "intermediate_size") -> Mlp:
    return Mlp(
        name=name,
        hidden=config.size("hidden_size"),
        width=config.size(width_key),
        activation=config.choice("mlp_hidden_act", {"relu2": "relu2"}, default="relu2"),
    )


def moe(config: ModelConfig, name: str) -> Moe:
    shared = mlp(config, f"{name}.shared_experts", "moe_shared_expert_intermediate_size")
    return Moe(
        name=name,
        hidden=shared.hidden,
        width=config.size("moe_intermediate_size"),
        experts=config.size("n_routed_experts", "num_local_experts"),
        activation=shared.activation,
        routing=Routing(
            top_k=config.size("num_experts_per_tok"),
            scores="sigmoid",
            normalize=config.get("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor", 1.0),
            groups=config.size("n_group", default=1),
            top_groups=config.size("topk_group", default=1),
            group_score_terms=2,
        ),
        correction_bias=True,
        shared=shared,
        latent=config.size("moe_latent_size", default=0) or None,
        stacked_names=("experts.up_proj", "experts.down_proj"),
    )


def draft(config: ModelConfig, feed_forward: str) -> Draft:
    hidden, first, second = config.size("hidden_size"), "mtp.layers.0", "mtp.layers.1"
    return Draft(
        embedding_norm=norm(config, f"{first}.enorm"),
        state_norm=norm(config, f"{first}.hnorm"),
        join=Projection(f"{first}.eh_proj", hidden, 2 * hidden, quantizable=False),
        attention_norm=norm(config, f"{first}.norm"),
        attention=attention(config, f"{first}.mixer"),
        feed_forward=block(config, second, feed_forward),
        final_norm=norm(config, f"{second}.final_layernorm"),
        normed_state=True,
        unused=(".*",),  # the model's own tensors
    )
