"""BERT, and RoBERTa and XLM-RoBERTa, which differ in their positions and their classifier."""

from dataclasses import replace

from framework.architecture import (
    Affine,
    Encoder,
    LayerNorm,
    ModelConfig,
    SelfAttention,
    Stack,
    Sublayer,
    classifier,
    is_classifier,
    labels,
)
from model_zoo import bidirectional

# Older checkpoints call a norm's weight and bias by their Greek letters.
RENAMES = (
    ("roberta.", ""),
    ("bert.", ""),
    ("Norm.gamma", "Norm.weight"),
    ("Norm.beta", "Norm.bias"),
)


def describe(config: ModelConfig) -> Encoder:
    return encoder(config, "pooler.dense", "classifier")


def describe_roberta(config: ModelConfig) -> Encoder:
    model = encoder(config, "classifier.dense", "classifier.out_proj")
    padding_id = config.get("pad_token_id", 1)
    return replace(model, padding_id=padding_id, context=model.context - padding_id - 1)


def encoder(config: ModelConfig, dense: str, output: str) -> Encoder:
    config.choice("position_embedding_type", {"absolute": None}, default="absolute")
    config.require(is_decoder=False, add_cross_attention=False)
    config.ignore("output_past", "tie_word_embeddings", "directionality")
    config.ignore(*(key for key in config.values if key.startswith("pooler_")))
    hidden, context = config.size("hidden_size"), config.size("max_position_embeddings")
    pooler = bidirectional.mean_pooler(config, hidden)
    if is_classifier(config):
        first = Affine(dense, hidden, hidden, activation="tanh")
        pooler = classifier(config, "cls", first, Affine(output, len(labels(config)), hidden))

    def table(name: str, rows: int) -> Affine:
        return Affine(f"embeddings.{name}_embeddings", rows, hidden, bias=False)

    layers = stack(config, hidden)
    return Encoder(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        context=context,
        tokens=table("word", config.size("vocab_size")),
        positions=table("position", context),
        segments=table("token_type", config.size("type_vocab_size", default=2)),
        stack=layers,
        final_norm=layers.final_norm.scale,
        pooler=pooler,
        unused=(r"embeddings\.(position|token_type)_ids", r"(pooler|cls|lm_head)\..*"),
        renames=RENAMES,
    )


def stack(config: ModelConfig, hidden: int) -> Stack:
    """Each norm follows a sublayer, and so is listed with the next."""
    eps = config.number("layer_norm_eps", 1e-12)
    heads = bidirectional.heads(config, "num_attention_heads", hidden, default=12)
    sublayers, norm = [], LayerNorm("embeddings.LayerNorm", hidden, eps)
    for layer in range(config.size("num_hidden_layers")):
        prefix = f"encoder.layer.{layer}"
        parts = ("self.query", "self.key", "self.value", "output.dense")
        q, k, v, out = (Affine(f"{prefix}.attention.{part}", hidden, hidden) for part in parts)
        names = f"{prefix}.intermediate.dense", f"{prefix}.output.dense"
        mlp = bidirectional.feed_forward(config, *names, hidden, "gelu", 3072)
        middle = LayerNorm(f"{prefix}.attention.output.LayerNorm", hidden, eps)
        sublayers += [
            Sublayer(norm, SelfAttention(qkv=(q, k, v), output=out, heads=heads), post_norm=True),
            Sublayer(middle, mlp, post_norm=True),
        ]
        norm = LayerNorm(f"{prefix}.output.LayerNorm", hidden, eps)
    return Stack(tuple(sublayers), norm)
