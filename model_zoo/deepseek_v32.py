"""DeepSeek V3.2: V3, in which an indexer chooses the tokens that each query attends to."""

from collections.abc import Sequence

from framework.architecture import Architecture, Indexer, ModelConfig, SparseAttention
from model_zoo import deepseek

INDEX_NORM_EPS = 1e-6  # fixed in the reference model
LAYER_TYPES = dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"))


def describe(config: ModelConfig) -> Architecture:
    return decoder(config, has_indexer=(), interleaved=False)


def decoder(config: ModelConfig, *, has_indexer: Sequence[bool], interleaved: bool) -> Architecture:
    """Layers beyond `has_indexer` have one. `interleaved` says how its rope pairs channels."""
    config.require(rope_interleave=True, indexer_rope_interleave=interleaved)
    config.by_layer("layer_types", LAYER_TYPES, ["indexed_attention"] * _layers(config))
    if config.size("index_head_dim") < config.size("qk_rope_head_dim"):
        config.refuse("index_head_dim", "at least qk_rope_head_dim")

    def attention(config: ModelConfig, layer: int) -> SparseAttention:
        dense = deepseek.attention(config, layer)
        indexer = Indexer(
            name=f"{dense.name}.indexer",
            hidden=dense.hidden,
            query_rank=config.size("q_lora_rank"),
            heads=config.size("index_n_heads"),
            head_dim=config.size("index_head_dim"),
            interleaved=interleaved,
            norm_eps=INDEX_NORM_EPS,
        )
        return SparseAttention(
            **vars(dense),
            top_k=config.size("index_topk"),
            indexer=indexer if layer >= len(has_indexer) or has_indexer[layer] else None,
        )

    config = config.with_values(first_k_dense_replace=_dense_layers(config))
    return deepseek.with_prediction_layer(config, attention)


def _layers(config: ModelConfig) -> int:
    return config.size("num_hidden_layers")


def is_dense(config: ModelConfig) -> list[bool]:
    """For each layer: whether it has an MLP, and no experts."""
    leading = config.get("first_k_dense_replace", 3)
    usual = ["dense" if layer < leading else "sparse" for layer in range(_layers(config))]
    return config.by_layer("mlp_layer_types", {"dense": True, "sparse": False}, usual)


def _dense_layers(config: ModelConfig) -> int:
    dense = is_dense(config)
    if dense != sorted(dense, reverse=True):
        config.refuse("mlp_layer_types", "the dense layers first, and then the sparse ones")
    return sum(dense)
