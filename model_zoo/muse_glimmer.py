"""Muse Glimmer: gated attention, norms without weights, and no rope in the global layers."""

from dataclasses import replace

from framework.architecture import Architecture, Attention, ModelConfig, OutputGatedAttention, Rope
from model_zoo import gemma2, llama

DEFAULTS = {
    "hidden_activation": "silu",
    "rms_norm_eps": 1e-5,
    "final_logit_softcapping": 20.0,
    "tie_word_embeddings": False,
}
TOWERS = r"(model\.)?vision_(tower|adapter|projection)\..*"


def describe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(**DEFAULTS)
    config.ignore("out_hidden_size", "projector_hidden_act", "projector_hidden_size")
    plain, eps = gemma2.decoder(config, attention), config.number("post_norm_eps", 1e-8)
    blocks = (
        replace(block, output_norm=block.output_norm and replace(block.output_norm, eps=eps))
        for block in plain.blocks
    )
    return replace(
        plain,
        blocks=tuple(blocks),
        final_norm=llama.norm(config, "model.norm"),
        embedding_gain=1.0,
        embedding_norm_eps=llama.norm_eps(config),
        logit_gain=config.number("output_multiplier", 26**-0.5),
        unused=(TOWERS,),
    )


def attention(config: ModelConfig, layer: int) -> Attention:
    theta = config.get("rope_parameters", {}).get("rope_theta", config.number("rope_theta", 1e4))
    local = [after % 4 > 0 for after in reversed(range(config.size("num_hidden_layers")))]
    kinds = ["sliding_attention" if each else "full_attention" for each in local]
    slides = config.by_layer("layer_types", llama.SLIDES, kinds)[layer]
    thetas = [theta * each for each in local]
    has_rope = config.by_layer("layer_rope_theta", {0: False, theta: True}, thetas)[layer]
    plain = OutputGatedAttention(**vars(llama.attention(config, layer)))
    return replace(
        plain,
        scale=plain.scale * config.number("qk_scale_factor", 3.87),
        rope=plain.rope if has_rope else Rope.none(config),
        qk_norm_eps=llama.norm_eps(config),
        qk_norm_weights=False,
        window=config.size("sliding_window", default=2048) if slides else None,
    )
