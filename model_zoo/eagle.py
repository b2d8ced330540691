"""EAGLE and EAGLE-3 drafts: one Llama layer, in a checkpoint of its own."""

from dataclasses import replace

from framework.architecture import Architecture, Block, Draft, ModelConfig, Projection, Vector
from model_zoo import llama

LAYER = "layers.0"


def describe(config: ModelConfig, model: Architecture) -> Draft:
    if config.get("draft_vocab_size"):
        config.refuse("draft_vocab_size", "absent; for an EAGLE-3 draft, use speculative=eagle3")
    join = Projection("fc", model.hidden, 2 * model.hidden, bias=config.get("bias", True))
    return replace(_layer(config, model), join=join)


def describe_third(config: ModelConfig, model: Architecture) -> Draft:
    config.require(norm_before_fc=False, fc_norm=False, norm_output=False)
    layer, taps, hidden = _layer(config, model), _taps(config, model), model.hidden
    vocabulary = config.size("draft_vocab_size")
    return replace(
        layer,
        taps=taps,
        fuse=Projection("fc", hidden, len(taps) * hidden),
        embedding_norm=llama.norm(config, f"{LAYER}.input_layernorm"),
        state_norm=llama.norm(config, f"{LAYER}.hidden_norm"),
        normed_residual=bool(config.get("norm_before_residual")),
        attention=replace(llama.attention(config, 0), name=layer.attention.name, inputs=2 * hidden),
        final_norm=llama.norm(config, "norm"),
        head=Projection("lm_head", vocabulary, hidden, "vocabulary"),
        offsets=Vector("d2t", vocabulary, integers=True) if vocabulary < model.vocabulary else None,
        unused=(*layer.unused, "t2d", "d2t"),
    )


def _layer(config: ModelConfig, model: Architecture) -> Draft:
    wanted = {"num_hidden_layers": 1, "hidden_size": model.hidden, "vocab_size": model.vocabulary}
    for key, size in wanted.items():
        if config.size(key) != size:
            config.refuse(key, f"{size} to draft for this model")
    return Draft(
        embedding=replace(model.embedding, name="embed_tokens"),
        attention=replace(llama.attention(config, 0), name=f"{LAYER}.self_attn"),
        feed_forward=Block(
            llama.norm(config, f"{LAYER}.post_attention_layernorm"),
            replace(llama.mlp(config, 0), name=f"{LAYER}.mlp"),
        ),
        # A plan made before the download cannot see it, and takes the model's embedding instead.
        unused=(r"embed_tokens\.weight",),
        renames=(("midlayer", LAYER),),
    )


def _taps(config: ModelConfig, model: Architecture) -> tuple[int, ...]:
    key, layers = "eagle_aux_hidden_state_layer_ids", model.layers
    outputs = config.get("eagle_config", {}).get(key)
    taps = config.get(key) or [layer + 1 for layer in outputs or ()] or [2, layers // 2, layers - 3]
    if not all(type(layer) is int and 0 <= layer < layers for layer in taps):
        config.refuse(key, f"a list of layers below {layers}")
    return tuple(taps)
