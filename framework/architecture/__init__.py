"""A model's structure as data, without torch.

A family in `model_zoo` returns an `Architecture`. The planner counts its bytes and checks its
splits, the layers are built from it, and the loader expects exactly its tensors.
"""

from framework.architecture.decoder import Architecture, Block, BlockDraft, Draft, DraftSpec
from framework.architecture.encoder import Encoder
from framework.architecture.heads import classifier, is_classifier, labels, saved_class
from framework.layers.attention.spec import (
    Attention,
    FusedAttention,
    OutputGatedAttention,
    WideNormAttention,
)
from framework.layers.block_sparse.spec import BlockSparseAttention
from framework.layers.compressed_attention.spec import (
    CompressedAttention,
    Compressor,
    EntryIndexer,
)
from framework.layers.gemma_vit.spec import GemmaVit
from framework.layers.kda.spec import KimiDelta
from framework.layers.mla.spec import LatentAttention
from framework.layers.mlp.spec import Activation, FusedMlp, Mlp
from framework.layers.moe.spec import Moe, Routing
from framework.layers.ngram_table.spec import NgramEmbedding
from framework.layers.per_layer.spec import PerLayerEmbeddings, PerLayerInput
from framework.layers.pooled_attention.spec import PooledAttention, PooledIndexer
from framework.layers.qsa.spec import QwenSparseAttention
from framework.layers.qwen_vit.spec import QwenVit
from framework.layers.recurrent.spec import GatedDelta, Mamba2, SigmoidGatedDelta
from framework.layers.side_by_side.spec import SideBySide
from framework.layers.siglip.spec import Siglip
from framework.layers.softplus_moe.spec import SoftplusMoe
from framework.layers.sparse_attention.spec import GatedSparseAttention, Indexer, SparseAttention
from framework.layers.streams.spec import (
    AllStreams,
    Connection,
    GatedConnection,
    HyperConnection,
    MeanOfStreams,
)
from framework.spec.caches import Paged, State
from framework.spec.layer import Cost, LayerSpec
from framework.spec.model_config import ModelConfig
from framework.spec.pooler import Pooler
from framework.spec.rope import QueryScale, Rope
from framework.spec.stack import (
    Affine,
    FeedForward,
    LayerNorm,
    Nonlinearity,
    SelfAttention,
    Stack,
    Sublayer,
)
from framework.spec.tensors import Norm, Projection, Shard, Vector
from framework.spec.tower import BICUBIC, LANCZOS, PROCESSOR, Pixels

__all__ = [
    "BICUBIC",
    "LANCZOS",
    "PROCESSOR",
    "Activation",
    "Affine",
    "AllStreams",
    "Architecture",
    "Attention",
    "Block",
    "BlockDraft",
    "BlockSparseAttention",
    "CompressedAttention",
    "Compressor",
    "Connection",
    "Cost",
    "Draft",
    "DraftSpec",
    "Encoder",
    "EntryIndexer",
    "FeedForward",
    "FusedAttention",
    "FusedMlp",
    "GatedConnection",
    "GatedDelta",
    "GatedSparseAttention",
    "GemmaVit",
    "HyperConnection",
    "Indexer",
    "KimiDelta",
    "LatentAttention",
    "LayerNorm",
    "LayerSpec",
    "Mamba2",
    "MeanOfStreams",
    "Mlp",
    "ModelConfig",
    "Moe",
    "NgramEmbedding",
    "Nonlinearity",
    "Norm",
    "OutputGatedAttention",
    "Paged",
    "PerLayerEmbeddings",
    "PerLayerInput",
    "Pixels",
    "PooledAttention",
    "PooledIndexer",
    "Pooler",
    "Projection",
    "QueryScale",
    "QwenSparseAttention",
    "QwenVit",
    "Rope",
    "Routing",
    "SelfAttention",
    "Shard",
    "SideBySide",
    "Siglip",
    "SigmoidGatedDelta",
    "SoftplusMoe",
    "SparseAttention",
    "Stack",
    "State",
    "Sublayer",
    "Vector",
    "WideNormAttention",
    "classifier",
    "is_classifier",
    "labels",
    "saved_class",
]
