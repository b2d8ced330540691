"""Qwen3-VL: Qwen3, dense or with experts, under a tower that Qwen3.5 has too."""

import math
from dataclasses import replace

from framework.architecture import (
    BICUBIC,
    PROCESSOR,
    Affine,
    Architecture,
    LayerNorm,
    Mlp,
    ModelConfig,
    Moe,
    Pixels,
    QwenVit,
    SelfAttention,
    Stack,
    Sublayer,
)
from model_zoo import bidirectional, llama, qwen3, qwen3_moe

EPS = 1e-6
LEAST_PIXELS, MOST_PIXELS = 2**16, 2**24  # for a checkpoint without its processor's settings
SECTIONS = [24, 20, 20]


def describe(config: ModelConfig) -> Architecture:
    return with_tower(qwen3.describe(config), config, SECTIONS)


def describe_moe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(norm_topk_prob=True)
    return with_tower(llama.decoder(config, qwen3_moe.attention, _experts), config, SECTIONS)


def _experts(config: ModelConfig, layer: int) -> Mlp | Moe:
    """Qwen published the stacks transposed, and transformers saves them the usual way."""
    branch = qwen3_moe.feed_forward(config, layer)
    return replace(branch, stacked_transposed=None) if isinstance(branch, Moe) else branch


def with_tower(model: Architecture, config: ModelConfig, sections: list[int]) -> Architecture:
    """`sections` are the rotary pairs of each axis, unless config.json has its own."""
    model = replace(model, renames=(*model.renames, ("model.visual.", "visual.")))
    has_tower, text_only = config.get("vision_config"), config.get("language_model_only")
    if text_only or not has_tower:
        return replace(model, unused=(*model.unused, QwenVit.names))
    vision, processor = config.section("vision_config"), config.section(PROCESSOR)
    if vision.size("out_hidden_size", default=model.hidden) != model.hidden:
        vision.refuse("out_hidden_size", f"the decoder's hidden size, {model.hidden}")
    hidden, merge = vision.size("hidden_size"), vision.size("spatial_merge_size", default=2)
    heads = bidirectional.heads(vision, "num_heads", hidden, default=16)
    theta = vision.section("rope_parameters").number("rope_theta", 10000.0)
    pairs, merged = hidden // heads // 4, hidden * merge**2

    def merger(name: str) -> tuple[Affine, Affine]:
        return (
            Affine(f"{name}.linear_fc1", merged, merged, activation="gelu"),
            Affine(f"{name}.linear_fc2", model.hidden, merged),
        )

    taps = []
    for index, layer in enumerate(_tapped_layers(vision, model)):
        name = f"visual.deepstack_merger_list.{index}"
        taps.append((2 * layer + 2, (LayerNorm(f"{name}.norm", merged, EPS), *merger(name))))
    size = processor.section("size")
    least = size.size("shortest_edge", "min_pixels", default=LEAST_PIXELS)
    most = size.size("longest_edge", "max_pixels", default=MOST_PIXELS)
    tower = QwenVit(
        token_id=config.size("image_token_id"),
        patch=vision.size("patch_size", default=16),
        merge=merge,
        pixels=Pixels.read(processor, BICUBIC),
        rope_axes=_rope_axes(config, model, sections),
        stack=_stack(vision, hidden, heads),
        merger=merger("visual.merger"),
        taps=tuple(taps),
        frames=vision.size("temporal_patch_size", default=2),
        positions_a_side=math.isqrt(vision.size("num_position_embeddings", default=2304)),
        frequencies=tuple(theta ** (-pair / pairs) for pair in range(pairs)),
        least_pixels=processor.size("min_pixels", default=least),
        most_pixels=processor.size("max_pixels", default=most),
    )
    return replace(model, tower=tower)


def _stack(vision: ModelConfig, hidden: int, heads: int) -> Stack:
    sublayers = []
    for layer in range(vision.size("depth")):
        prefix = f"visual.blocks.{layer}"
        attention = SelfAttention(
            qkv=(Affine(f"{prefix}.attn.qkv", 3 * hidden, hidden),),
            output=Affine(f"{prefix}.attn.proj", hidden, hidden),
            heads=heads,
            rope=0,
        )
        names = f"{prefix}.mlp.linear_fc1", f"{prefix}.mlp.linear_fc2"
        mlp = bidirectional.feed_forward(vision, *names, hidden, "gelu_pytorch_tanh", 4304)
        first, second = bidirectional.norms(hidden, EPS, f"{prefix}.norm", "1", "2")
        sublayers += [Sublayer(first, attention), Sublayer(second, mlp)]
    return Stack(tuple(sublayers), LayerNorm("visual.merger.norm", hidden, EPS))


def _tapped_layers(vision: ModelConfig, model: Architecture) -> list[int]:
    key, depth = "deepstack_visual_indexes", vision.size("depth")
    layers: list[int] = vision.get(key, [])
    if layers != sorted(set(layers) & set(range(depth))) or len(layers) > model.layers:
        vision.refuse(key, f"rising, below {depth}, and no more than the decoder's layers")
    return layers


def _rope_axes(config: ModelConfig, model: Architecture, usual: list[int]) -> tuple[int, ...]:
    """The axes take turns, and time has the pairs that are left over."""
    rope = ModelConfig(config.get("rope_parameters", {}) | config.get("rope_scaling", {}))
    if not rope.get("mrope_interleaved", True):
        rope.refuse("mrope_interleaved", "true")
    sections = rope.get("mrope_section", usual)
    pairs = range(len(model.attentions[0].rope.frequencies) if model.attentions else 0)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
