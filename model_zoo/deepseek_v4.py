"""DeepSeek V4: compressed attention and experts, joined by four residual streams."""

from dataclasses import replace

from framework.architecture import (
    Architecture,
    Block,
    CompressedAttention,
    Compressor,
    EntryIndexer,
    HyperConnection,
    LayerSpec,
    Mlp,
    ModelConfig,
    Rope,
    Routing,
    SoftplusMoe,
)
from model_zoo import llama

WINDOW, INDEXED, DENSE = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
KINDS = {0: WINDOW, 4: INDEXED, 128: DENSE}  # by the publisher's `compress_ratios`
MOST_INDEXED_RATIO = 16  # the smallest default page
PARTS = ("w1", "w3", "w2")
# This file uses the publisher's names. These renames, in order, turn transformers' into them.
FROM_TRANSFORMERS = (
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    ("model.hc_head", "hc_head"),
    ("hc_head.hc_", "hc_head_"),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".attn.norm.", ".attn.kv_norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".sinks", ".attn_sink"),
    (".q_a_norm.", ".q_norm."),
    (".kv_proj.", ".wkv."),
    *((f".{part}_proj.", f".w{part}.") for part in ("q_a", "q_b", "o_a", "o_b")),
    *((f".{part}_proj.", f".{w}.") for part, w in zip(("gate", "up", "down"), PARTS, strict=True)),
)
# These turn the publisher's names into the ones that all families share.
TO_USUAL = (
    ("embed.weight", "embed_tokens.weight"),
    ("lm_head.weight", "head.weight"),
    ("head.weight", "lm_head.weight"),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".scale", ".weight_scale_inv"),
    (".weight_scale_invs", ".scales"),  # GPTQ's, which the line above has caught
)


def describe(config: ModelConfig) -> Architecture:
    config.require(
        num_key_value_heads=1,
        attention_bias=False,
        mlp_bias=False,
        hidden_act="silu",
        swiglu_limit=10.0,
        scoring_func="sqrtsoftplus",
        topk_method="noaux_tc",
        norm_topk_prob=True,
        n_shared_experts=1,
    )
    # The planner reads the first, and the others describe drafters that are not run.
    config.ignore("expert_dtype", "num_nextn_predict_layers")
    config.ignore(*(key for key in config.values if key.startswith("dspark_")))
    blocks = []
    for layer, (kind, hashed) in enumerate(zip(_kinds(config), _hashed(config), strict=True)):
        prefix = f"model.layers.{layer}"
        branches = {"attn": attention(config, prefix, kind), "ffn": experts(config, prefix, hashed)}
        blocks += [
            block(config, f"{prefix}.{part}_norm", branch, f"{prefix}.hc_{part}")
            for part, branch in branches.items()
        ]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=config.size("hidden_size"),
        blocks=tuple(blocks),
        final_connection=replace(connection(config, "hc_head"), rounds=0),
        final_norm=llama.norm(config, "model.norm"),
        tied_head=bool(config.get("tie_word_embeddings")),
        unused=(r"(model\.)?mtp\..*",),
        renames=(*FROM_TRANSFORMERS, *TO_USUAL),
    )


def block(config: ModelConfig, norm: str, branch: LayerSpec, gates: str) -> Block:
    return Block(llama.norm(config, norm), branch, connection=connection(config, gates))


def connection(config: ModelConfig, name: str) -> HyperConnection:
    return HyperConnection(
        name=name,
        streams=config.size("hc_mult", default=4),
        hidden=config.size("hidden_size"),
        norm_eps=llama.norm_eps(config),
        eps=config.number("hc_eps", 1e-6),
        rounds=config.size("hc_sinkhorn_iters", default=20),
    )


def attention(config: ModelConfig, prefix: str, kind: str) -> CompressedAttention:
    heads, groups = config.size("num_attention_heads"), config.size("o_groups")
    if heads % groups:
        config.refuse("o_groups", f"a divisor of the {heads} attention heads")
    plain = CompressedAttention(
        name=f"{prefix}.attn",
        hidden=config.size("hidden_size"),
        heads=heads,
        head_dim=config.size("head_dim"),
        query_rank=config.size("q_lora_rank"),
        groups=groups,
        group_rank=config.size("o_lora_rank"),
        window=config.size("sliding_window"),
        rope=_rope(config, compressed=kind != WINDOW),
        norm_eps=llama.norm_eps(config),
    )
    index_dim, index_heads, top_k = map(
        config.size, ("index_head_dim", "index_n_heads", "index_topk")
    )
    for key, dim in (("head_dim", plain.head_dim), ("index_head_dim", index_dim)):
        if dim % 2 or dim < 2 * len(plain.rope.frequencies):
            config.refuse(key, "even, and at least qk_rope_head_dim")
    ratios = _ratios(config)
    if kind == WINDOW:
        return plain
    compressor = Compressor(
        name=f"{plain.name}.compressor",
        hidden=plain.hidden,
        dim=plain.head_dim,
        ratio=ratios[kind],
        overlaps=kind == INDEXED,
        norm_eps=plain.norm_eps,
    )
    indexer = EntryIndexer(
        name=f"{plain.name}.indexer",
        query_rank=plain.query_rank,
        heads=index_heads,
        top_k=top_k,
        compressor=replace(compressor, name=f"{plain.name}.indexer.compressor", dim=index_dim),
    )
    return replace(plain, compressor=compressor, indexer=indexer if kind == INDEXED else None)


def experts(config: ModelConfig, prefix: str, hashed: bool) -> SoftplusMoe:
    shared = Mlp(
        activation="clamped_silu",
        name=f"{prefix}.ffn.shared_experts",
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
        parts=PARTS,
    )
    count, top_k = config.size("n_routed_experts"), config.size("num_experts_per_tok")
    if top_k > count:
        config.refuse("num_experts_per_tok", f"at most the {count} experts")
    return SoftplusMoe(
        activation="clamped_silu",
        name=f"{prefix}.ffn",
        hidden=shared.hidden,
        width=shared.width,
        experts=count,
        routing=Routing(
            top_k=top_k, normalize=True, scale=config.number("routed_scaling_factor", 1.5)
        ),
        correction_bias=not hashed,
        hashed_tokens=config.size("vocab_size") * hashed,
        shared=shared,
        parts=PARTS,
    )


def _kinds(config: ModelConfig) -> list[str]:
    config.ignore("compress_ratios")
    if config.get("layer_types"):
        return config.by_layer("layer_types", {kind: kind for kind in KINDS.values()}, [])
    return config.by_layer("compress_ratios", KINDS, [])


def _hashed(config: ModelConfig) -> list[bool]:
    leading, layers = config.get("num_hash_layers", 3), range(config.size("num_hidden_layers"))
    usual = ["hash_moe" if layer < leading else "moe" for layer in layers]
    return config.by_layer("mlp_layer_types", {"hash_moe": True, "moe": False}, usual)


def _ratios(config: ModelConfig) -> dict[str, int]:
    rates = config.section("compress_rates")
    ratios = {kind: rates.size(kind, default=ratio) for ratio, kind in KINDS.items() if ratio}
    odd = any(ratio < 2 or ratio.bit_count() != 1 for ratio in ratios.values())
    if odd or ratios[INDEXED] > MOST_INDEXED_RATIO:
        wanted = f"powers of two from 2, and at most {MOST_INDEXED_RATIO} for {INDEXED}"
        config.refuse("compress_rates", wanted)
    return ratios


def _rope(config: ModelConfig, compressed: bool) -> Rope:
    """Only the layers with entries take the scaling, and YaRN there has no gain."""
    config.ignore("compress_rope_theta", "rope_theta", "qk_rope_head_dim")
    head_dim = config.size("head_dim")
    usual = config.size("qk_rope_head_dim", default=head_dim // 8) / head_dim
    share = config.number("partial_rotary_factor", usual)
    stated = config.get("rope_scaling") or config.get("rope_parameters", {})
    if "main" in stated:  # as transformers saves it
        own = stated["compress" if compressed else "main"]
    elif compressed:
        theta = config.number("compress_rope_theta", 160000.0)
        own = {"attention_factor": 1.0} | stated | {"rope_theta": theta}
    else:
        own = {}
    flat = config.with_values(rope_scaling=None, rope_parameters=own, partial_rotary_factor=share)
    rope = Rope.read(flat, head_dim, interleaved=True)
    if rope.gain != 1:
        config.refuse("rope_parameters", "a scaling whose attention_factor is 1")
    return rope
