"""Idefics 3 and SmolVLM: Llama, with SigLIP as its tower."""

from dataclasses import replace

from framework.architecture import (
    LANCZOS,
    PROCESSOR,
    Affine,
    Architecture,
    ModelConfig,
    Pixels,
    SelfAttention,
    Siglip,
    Stack,
    Sublayer,
)
from model_zoo import bidirectional, llama

VISION = "model.vision_model"


def describe(config: ModelConfig) -> Architecture:
    config.section("text_config").choice("model_type", {"llama": None}, default="llama")
    config.require(qk_layer_norms=False, use_resampler=False)
    config.ignore("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha")
    if not config.get("vision_config"):
        config.ignore("scale_factor")
        return replace(llama.describe(config), unused=(Siglip.names,))
    return replace(llama.describe(config), tower=tower(config))


def tower(config: ModelConfig) -> Siglip:
    vision, processor = config.section("vision_config"), config.section(PROCESSOR)
    hidden, patch = vision.size("hidden_size", default=1152), vision.size("patch_size", default=32)
    side, merge = vision.size("image_size", default=224), config.size("scale_factor", default=2)
    if side % (patch * merge):
        vision.refuse("image_size", "a multiple of patch_size times scale_factor")
    if processor.section("max_image_size").size("longest_edge", default=side) != side:
        processor.refuse("max_image_size", f"the tower's image_size, {side}")
    eps = vision.number("layer_norm_eps", 1e-6)
    sublayers = []
    for layer in range(vision.size("num_hidden_layers", default=12)):
        prefix = f"{VISION}.encoder.layers.{layer}"
        q, k, v, out = (
            Affine(f"{prefix}.self_attn.{part}_proj", hidden, hidden)
            for part in ("q", "k", "v", "out")
        )
        heads = bidirectional.heads(vision, "num_attention_heads", hidden, default=16)
        names = f"{prefix}.mlp.fc1", f"{prefix}.mlp.fc2"
        mlp = bidirectional.feed_forward(vision, *names, hidden, "gelu_pytorch_tanh", 3072)
        first, second = bidirectional.norms(hidden, eps, f"{prefix}.layer_norm", "1", "2")
        attention = SelfAttention(qkv=(q, k, v), output=out, heads=heads)
        sublayers += [Sublayer(first, attention), Sublayer(second, mlp)]
    (last,) = bidirectional.norms(hidden, eps, VISION, ".post_layernorm")
    connector = "model.connector.modality_projection.proj"
    return Siglip(
        token_id=config.size("image_token_id", default=128257),
        patch=patch,
        merge=merge,
        pixels=Pixels.read(processor, LANCZOS),
        stack=Stack(tuple(sublayers), last),
        connector=Affine(connector, config.size("hidden_size"), hidden * merge**2, bias=False),
        side=side,
        longest_edge=processor.section("size").size("longest_edge", default=4 * side),
        splits=bool(processor.get("do_image_splitting", True)),
    )
