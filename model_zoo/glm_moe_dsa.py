"""GLM-5: DeepSeek V3.2, in which a layer may take the choice of the indexer before it."""

from framework.architecture import Architecture, ModelConfig
from model_zoo import deepseek_v32

HAS_INDEXER = {"full": True, "shared": False, "F": True, "S": False}


def describe(config: ModelConfig) -> Architecture:
    config.require(moe_router_dtype="float32")
    config.ignore("index_share_for_mtp_iteration")  # it saves time, and changes only drafts
    return deepseek_v32.decoder(config, has_indexer=_has_indexers(config), interleaved=True)


def _has_indexers(config: ModelConfig) -> list[bool]:
    """For each layer, from a list, or else a pattern, or else a period."""
    period, offset = config.size("index_topk_freq", default=1), "index_skip_topk_offset"
    leading, layers = config.number(offset, 2), range(config.size("num_hidden_layers"))
    periodic = ["S" if max(0, layer + 1 - leading) % period else "F" for layer in layers]
    if (pattern := config.get("index_topk_pattern")) is not None:
        config = config.with_values(index_topk_pattern=list(pattern))
    key = "index_topk_pattern" if pattern and not config.get("indexer_types") else "indexer_types"
    own = config.by_layer(key, HAS_INDEXER, periodic)
    if not own[0]:
        config.refuse(
            key if config.get(key) else offset, "such that the first layer has its own indexer"
        )
    return own
