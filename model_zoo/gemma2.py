"""Gemma 2: norms on both sides of each branch, soft-capped logits, and alternating windows."""

from collections.abc import Callable
from dataclasses import replace

from framework.architecture import Architecture, Attention, Block, Mlp, ModelConfig, Norm
from model_zoo import llama

NORMS = (
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def describe(config: ModelConfig) -> Architecture:
    return decoder(config, attention)


def decoder(
    config: ModelConfig,
    attention_of: Callable[[ModelConfig, int], Attention],
    norm_offset: float = 1.0,
) -> Architecture:
    def norm(name: str) -> Norm:
        return replace(llama.norm(config, name), offset=norm_offset)

    plain = llama.decoder(config, attention_of, mlp)
    blocks = []
    for index, block in enumerate(plain.blocks):
        before, after = (norm(f"model.layers.{index // 2}.{name}") for name in NORMS[index % 2])
        blocks.append(Block(before, block.branch, output_norm=after))
    return replace(
        plain,
        blocks=tuple(blocks),
        final_norm=norm("model.norm"),
        tied_head=config.get("tie_word_embeddings", True),
        embedding_gain=plain.hidden**0.5,
        scales_given_embeddings=False,  # its embedding module scales what it returns
        logit_soft_cap=config.get("final_logit_softcapping"),
    )


def attention(config: ModelConfig, layer: int) -> Attention:
    slides = llama.slides(config, layer, usual=layer % 2 == 0)
    return replace(
        llama.attention(config, layer),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        window=config.get("sliding_window") if slides else None,
        soft_cap=config.get("attn_logit_softcapping"),
    )


def mlp(config: ModelConfig, layer: int) -> Mlp:
    activation = config.choice("hidden_activation", llama.ACTIVATIONS, default="gelu_pytorch_tanh")
    return replace(llama.mlp(config, layer), activation=activation)
