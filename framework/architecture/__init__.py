"""A model's structure as data, without torch.

A family in `model_zoo` returns an `Architecture`. The planner counts its bytes and checks its
splits, the layers are built from it, and the loader expects exactly its tensors.
"""

from framework.architecture.attention import Attention, LatentAttention
from framework.architecture.decoder import Architecture, Block, Draft
from framework.architecture.feed_forward import Mlp, Moe, Routing
from framework.architecture.model_config import ModelConfig
from framework.architecture.rope import Rope
from framework.architecture.tensors import Norm, Projection, Shard, Vector

__all__ = [
    "Architecture",
    "Attention",
    "Block",
    "Draft",
    "LatentAttention",
    "Mlp",
    "ModelConfig",
    "Moe",
    "Norm",
    "Projection",
    "Rope",
    "Routing",
    "Shard",
    "Vector",
]
