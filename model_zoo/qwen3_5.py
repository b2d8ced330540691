"""Qwen3.5 and its successors: three layers of Gated DeltaNet to one of gated attention."""

from collections.abc import Callable
from dataclasses import replace

from framework.architecture import (
    Architecture,
    Attention,
    Block,
    Draft,
    GatedDelta,
    Mlp,
    ModelConfig,
    Moe,
    Norm,
    Projection,
)
from model_zoo import llama, qwen2_moe, qwen3_vl

STATE_TYPES = {name: name for name in ("float32", "bfloat16", "float16")}
IS_RECURRENT = {"linear_attention": True, "full_attention": False}
SILU = dict.fromkeys(("silu", "swish"))

FeedForward = Callable[[ModelConfig, int], Mlp | Moe]


def describe(config: ModelConfig) -> Architecture:
    return hybrid(config, llama.mlp)


def describe_moe(config: ModelConfig) -> Architecture:
    return hybrid(config, qwen2_moe.feed_forward)


def describe_next(config: ModelConfig) -> Architecture:
    """Qwen3-Next came before, and differs only in how its projections are stored."""
    return hybrid(config, qwen2_moe.feed_forward, packed=True)


def hybrid(config: ModelConfig, feed_forward: FeedForward, packed: bool = False) -> Architecture:
    config = config.with_defaults(partial_rotary_factor=0.25, norm_topk_prob=True)
    config.ignore("mlp_only_layers", "mtp_use_dedicated_embeddings")
    blocks = []
    for layer, recurrent in enumerate(recurrent_layers(config)):
        prefix = f"model.layers.{layer}"
        mixer = gated_delta(config, prefix, packed) if recurrent else attention(config, prefix)
        blocks += [
            Block(norm(config, f"{prefix}.input_layernorm"), mixer),
            Block(norm(config, f"{prefix}.post_attention_layernorm"), feed_forward(config, layer)),
        ]
    model = Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        blocks=tuple(blocks),
        final_norm=norm(config, "model.norm"),
        tied_head=bool(config.get("tie_word_embeddings")),
        unused=(r"mtp\..*",),
        # Qwen3-Next's config.json does not mention the layer that its checkpoint has.
        draft=draft(config, feed_forward) if config.get("mtp_num_hidden_layers", packed) else None,
    )
    return qwen3_vl.with_tower(model, config, sections=[11, 11, 10])


def recurrent_layers(config: ModelConfig, kinds: dict[str, bool] = IS_RECURRENT) -> list[bool]:
    """Unless `layer_types` says otherwise, the last layer of each period has attention."""
    period = config.size("full_attention_interval", default=4)
    layers = range(1, config.size("num_hidden_layers") + 1)
    usual = ["linear_attention" if layer % period else "full_attention" for layer in layers]
    return config.by_layer("layer_types", kinds, usual)


def norm(config: ModelConfig, name: str) -> Norm:
    return replace(llama.norm(config, name), offset=1.0)


def attention(config: ModelConfig, prefix: str) -> Attention:
    return replace(
        llama.attention(config, 0),
        name=f"{prefix}.self_attn",
        qk_norm_eps=llama.norm_eps(config),
        qk_norm_offset=1.0,
        gated=config.get("attn_output_gate", True),
    )


def gated_delta(config: ModelConfig, prefix: str, packed: bool) -> GatedDelta:
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, SILU, default="silu")
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    if heads % key_heads:
        config.refuse("linear_num_key_heads", f"a divisor of the {heads} value heads")
    return GatedDelta(
        name=f"{prefix}.linear_attn",
        hidden=config.size("hidden_size"),
        heads=heads,
        key_heads=key_heads,
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=taps(config, "linear_conv_kernel_dim"),
        norm_eps=llama.norm_eps(config),
        state_type=config.choice("mamba_ssm_dtype", STATE_TYPES, default="float32"),
        packed=packed,
    )


def taps(config: ModelConfig, *keys: str) -> int:
    if not 2 <= (width := config.size(*keys, default=4)) <= 16:
        config.refuse(keys[0], "from 2 to 16")
    return width


def draft(config: ModelConfig, feed_forward: FeedForward) -> Draft:
    hidden, prefix = config.size("hidden_size"), "mtp.layers.0"
    own_embedding = Projection(
        "mtp.embed_tokens", config.size("vocab_size"), hidden, "vocabulary", quantizable=False
    )
    branch = replace(feed_forward(config, 0), name=f"{prefix}.mlp")
    if isinstance(branch, Moe) and branch.shared:
        branch = replace(branch, shared=replace(branch.shared, name=f"{branch.name}.shared_expert"))
    return Draft(
        embedding=own_embedding if config.get("mtp_use_dedicated_embeddings") else None,
        embedding_norm=norm(config, "mtp.pre_fc_norm_embedding"),
        state_norm=norm(config, "mtp.pre_fc_norm_hidden"),
        join=Projection("mtp.fc", hidden, 2 * hidden, quantizable=False),
        attention_norm=norm(config, f"{prefix}.input_layernorm"),
        attention=attention(config, prefix),
        feed_forward=Block(norm(config, f"{prefix}.post_attention_layernorm"), branch),
        final_norm=norm(config, "mtp.norm"),
        normed_state=True,
        unused=(".*",),  # the model's own tensors
    )
