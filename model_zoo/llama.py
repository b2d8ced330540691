"""Llama, and the parts of it that the other families reuse."""

from collections.abc import Callable

from framework.architecture import (
    Activation,
    Architecture,
    Attention,
    Block,
    LatentAttention,
    Mlp,
    ModelConfig,
    Moe,
    Norm,
    Rope,
)

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
SLIDES = {"sliding_attention": True, "full_attention": False}


def describe(config: ModelConfig) -> Architecture:
    return decoder(config, attention, mlp)


def decoder(
    config: ModelConfig,
    attention_of: Callable[[ModelConfig, int], Attention | LatentAttention],
    feed_forward_of: Callable[[ModelConfig, int], Mlp | Moe],
) -> Architecture:
    """A pre-norm decoder whose layers hold the given branches."""
    blocks = []
    for layer in range(config.size("num_hidden_layers")):
        prefix = f"model.layers.{layer}"
        blocks += [
            Block(norm(config, f"{prefix}.input_layernorm"), attention_of(config, layer)),
            Block(
                norm(config, f"{prefix}.post_attention_layernorm"), feed_forward_of(config, layer)
            ),
        ]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        blocks=tuple(blocks),
        final_norm=norm(config, "model.norm"),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def norm(config: ModelConfig, name: str) -> Norm:
    return Norm(name, config.size("hidden_size"), norm_eps(config))


def norm_eps(config: ModelConfig) -> float:
    return config.number("rms_norm_eps", 1e-6)


def activation(config: ModelConfig) -> Activation:
    name: Activation = config.choice("hidden_act", ACTIVATIONS, default="silu")
    return name


def slides(config: ModelConfig, layer: int, usual: bool) -> bool:
    """Whether `layer_types` gives this layer a window. Without that key, `usual`."""
    return config.by_layer("layer_types", SLIDES, ())[layer] if config.get("layer_types") else usual


def attention(config: ModelConfig, layer: int) -> Attention:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", default=hidden // heads)
    kv_heads = config.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    bias = bool(config.get("attention_bias"))
    return Attention(
        name=f"model.layers.{layer}.self_attn",
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=Rope.read(config, head_dim),
        qkv_bias=bias,
        output_bias=bias,
    )


def mlp(config: ModelConfig, layer: int) -> Mlp:
    return Mlp(
        name=f"model.layers.{layer}.mlp",
        hidden=config.size("hidden_size"),
        width=config.size("intermediate_size"),
        activation=activation(config),
        bias=bool(config.get("mlp_bias")),
    )
