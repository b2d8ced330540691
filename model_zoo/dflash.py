"""DFlash drafts: a few Qwen3 layers in a checkpoint of their own, as transformers saves Muse
Glimmer's assistant, or as the method's authors publish theirs."""

from dataclasses import replace

from framework.architecture import Architecture, Block, BlockDraft, ModelConfig, Projection
from model_zoo import llama

MUSE = "muse_glimmer_assistant"


def describe(config: ModelConfig, model: Architecture) -> BlockDraft:
    config = config.with_defaults(**config.section("dflash_config").values)
    if config.size("hidden_size") != model.hidden:
        config.refuse("hidden_size", f"{model.hidden} to draft for this model")
    mask_token, outputs = config.get("mask_token_id"), config.get("target_layer_ids")
    if not _all_below([mask_token], model.vocabulary):
        config.refuse("mask_token_id", f"one of the model's {model.vocabulary} tokens")
    if not (outputs and _all_below(outputs, model.layers - 1)):
        config.refuse("target_layer_ids", f"a list of layers below {model.layers - 1}")

    is_muse, count = config.get("model_type") == MUSE, config.size("num_hidden_layers")
    usual = "sliding_attention" if is_muse else "full_attention"
    blocks, causal = [], set()
    for layer, windowed in enumerate(config.by_layer("layer_types", llama.SLIDES, [usual] * count)):
        prefix = f"layers.{layer}"
        attention = replace(
            llama.attention(config, layer),
            name=f"{prefix}.self_attn",
            qk_norm_eps=llama.norm_eps(config),
            window=config.size("sliding_window") if windowed else None,
        )
        mlp = replace(llama.mlp(config, layer), name=f"{prefix}.mlp")
        blocks += [
            Block(llama.norm(config, f"{prefix}.input_layernorm"), attention),
            Block(llama.norm(config, f"{prefix}.post_attention_layernorm"), mlp),
        ]
        if config.get("causal", windowed and not is_muse):
            causal.add(attention.name)
    return BlockDraft(
        taps=tuple(layer + 1 for layer in outputs),
        fuse=Projection("fc", model.hidden, len(outputs) * model.hidden),
        context_norm=llama.norm(config, "hidden_norm"),
        blocks=tuple(blocks),
        causal=frozenset(causal),
        final_norm=llama.norm(config, "norm"),
        mask_token=mask_token,
        block_size=config.size("block_size"),
        renames=(("encoder.fc", "fc"), ("encoder.output_norm_enc", "hidden_norm")),
    )


def _all_below(numbers: object, limit: int) -> bool:
    return isinstance(numbers, list) and all(type(n) is int and 0 <= n < limit for n in numbers)
