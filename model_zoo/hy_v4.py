"""Hy4: GLM-5's sparse MLA with sinks and a gate, over four residual streams that do not mix."""

from dataclasses import replace

from framework.architecture import (
    Architecture,
    GatedSparseAttention,
    LayerSpec,
    ModelConfig,
    Moe,
    SparseAttention,
)
from model_zoo import deepseek_v4, deepseek_v32, llama

GATES = ("hc_attn_layer", "hc_mlp_layer")  # of a layer's two blocks
# From transformers' own names to the publisher's.
RENAMES = (
    # `save_pretrained` misplaces one part of a name, and takes every gate for the attention's.
    (".linear_gate.", ".gate_proj."),
    (".hc_pre.hc_head.", ".hc_head."),
    *((f".hc_pre.{gates}.", f".{gates}.hc_pre.") for gates in GATES),
    (".attn_hc.", ".hc_attn_layer.hc_pre.hc_"),
    (".ffn_hc.", ".hc_mlp_layer.hc_pre.hc_"),
    (".self_attn.sinks", ".self_attn.learnable_sink_param"),
    (".self_attn.gate_proj.", ".self_attn.linear_gate."),
    *((f".hc_head.hc_{part}", f".hc_head.hc_head_{part}") for part in ("fn", "base", "scale")),
)


def describe(config: ModelConfig) -> Architecture:
    config.require(
        **dict.fromkeys(("use_mla", "use_dsa", "gated_mla", "learnable_sink", "enable_ihc"), True),
        gating_type="elementwise",
        hidden_act="silu",
        swiglu_limit=10.0,
        topk_method="noaux_tc",
    )
    # Logits are always float32, and the others are for training.
    config.ignore("enable_lm_head_fp32", "learnable_sink_init", "bitwise_backward_align")
    config.ignore("mtp_loss_factor")
    config = config.with_values(first_k_dense_replace=1).with_defaults(
        rms_norm_eps=1e-5, norm_topk_prob=True, routed_scaling_factor=2.827, n_shared_experts=1
    )
    own, magnitude = _has_indexers(config), config.number("hc_magnitude", 2.0)
    if magnitude <= 0:
        config.refuse("hc_magnitude", "positive")
    model = deepseek_v32.decoder(config, has_indexer=own, interleaved=True)
    last = replace(deepseek_v4.connection(config, "model.hc_head.hc_head"), rounds=0)
    blocks = []
    for index, block in enumerate(model.blocks):
        name = f"model.layers.{index // 2}.{GATES[index % 2]}.hc_pre.hc"
        gates = replace(last, name=name, magnitude=magnitude)
        blocks.append(replace(block, branch=_variant(config, block.branch), connection=gates))
    return replace(
        model,
        blocks=tuple(blocks),
        final_connection=last,
        draft=None,
        unused=(r"model\.mtp_layers\..*",),
        renames=RENAMES,
    )


def _has_indexers(config: ModelConfig) -> list[bool]:
    layers = range(config.size("num_hidden_layers"))
    usual = ["full" if layer == 0 or layer % 4 == 1 else "shared" for layer in layers]
    own = config.by_layer("indexer_types", {"full": True, "shared": False}, usual)
    if not own[0]:
        config.refuse("indexer_types", "such that the first layer has its own indexer")
    return own


def _variant(config: ModelConfig, branch: LayerSpec) -> LayerSpec:
    """Only the routed experts are clamped."""
    if isinstance(branch, Moe):
        return replace(branch, activation="clamped_silu")
    if not isinstance(branch, SparseAttention):
        return branch
    rope, indexer = branch.rope, branch.indexer
    if rope.gain != 1:
        config.refuse("rope_parameters", "such that it does not scale the rotated channels")
    if indexer:
        if indexer.head_dim % 2:
            config.refuse("index_head_dim", "even")
        # It rotates its trailing channels, so the pairs before them get a frequency of zero.
        still = (0.0,) * (indexer.head_dim // 2 - len(rope.frequencies))
        rope = replace(rope, frequencies=(*still, *rope.frequencies))
        indexer = replace(indexer, rope=rope, norm_eps=llama.norm_eps(config))
    return GatedSparseAttention(**vars(replace(branch, indexer=indexer)))
