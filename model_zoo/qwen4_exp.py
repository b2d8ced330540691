"""Qwen3.8-Flash-Next, for text: Qwen3.5 with QSA, gated streams and an n-gram table."""

import itertools
import math
from dataclasses import replace

from framework.architecture import (
    AllStreams,
    Architecture,
    Block,
    GatedConnection,
    GatedDelta,
    ModelConfig,
    NgramEmbedding,
    QwenSparseAttention,
    SigmoidGatedDelta,
)
from model_zoo import llama, qwen2_moe, qwen3_5

IS_RECURRENT = qwen3_5.IS_RECURRENT | {"indexed_attention": False}
IS_RECURRENT |= {"qwen_sparse_attention": False}  # as transformers 5.17 saves it
RECURRENCES = {"silu": GatedDelta, "sigmoid": SigmoidGatedDelta}  # by the gate on their output
MOST_REACH = 15  # earlier tokens, in a convolution
MOST_ROWS = 2**32  # of a head; the search for its prime grows with this


def describe(config: ModelConfig) -> Architecture:
    config = config.with_defaults(norm_topk_prob=True)
    config.require(indexer_kv_heads=1, attn_output_gate=True, hidden_act="silu")
    # The checkpoint holds the multipliers that the seed gave, and no drafter is run.
    config.ignore("seed", "number_of_conv_states", "language_model_only")
    config.ignore(*(key for key in config.values if key.startswith("mtp")))
    last, tables = connection(config, "model.hyper_connection_mixer"), _table_layers(config)
    blocks = []
    for layer, recurrent in enumerate(qwen3_5.recurrent_layers(config, IS_RECURRENT)):
        prefix, own = f"model.layers.{layer}", []
        if layer in tables:
            table = ngrams(config, f"{prefix}.ple", tables.index(layer))
            own.append(Block(None, table, connection=AllStreams(streams=last.streams)))
        mixer = (recurrence if recurrent else attention)(config, prefix)
        for part, branch in (("attn", mixer), ("mlp", qwen2_moe.feed_forward(config, layer))):
            gates = replace(last, name=f"{prefix}.{part}_hyper_connection", writes=True)
            own.append(Block(None, branch, connection=gates))
        blocks += [replace(own[0], starts_layer=True), *own[1:]]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=last.hidden,
        blocks=tuple(blocks),
        final_connection=last,
        final_norm=None,
        tied_head=bool(config.get("tie_word_embeddings")),
        unused=(r"mtp\..*", r"(model\.)?visual\..*"),
    )


def connection(config: ModelConfig, name: str) -> GatedConnection:
    if (streams := config.size("hc_count", default=4)) < 2:
        config.refuse("hc_count", "at least 2")
    return GatedConnection(
        name=name,
        streams=streams,
        hidden=config.size("hidden_size"),
        rank=config.size("hc_lowrank", default=320),
        norm_eps=llama.norm_eps(config),
        writes=False,
    )


def recurrence(config: ModelConfig, prefix: str) -> GatedDelta:
    kind: type[GatedDelta] = config.choice("output_gate_type", RECURRENCES, default="silu")
    usual = qwen3_5.gated_delta(config.with_values(output_gate_type=None), prefix, packed=False)
    return kind(**vars(usual))


def attention(config: ModelConfig, prefix: str) -> QwenSparseAttention:
    dense = qwen3_5.attention(config, prefix)
    group, budget = config.size("indexer_compress_ratio"), config.size("indexer_budget")
    if group not in (2, 4, 8, 16) or budget % group:
        config.refuse("indexer_compress_ratio", "2, 4, 8 or 16, and a divisor of indexer_budget")
    if (dim := config.size("indexer_head_dim")) < (rotated := 2 * len(dense.rope.frequencies)):
        config.refuse("indexer_head_dim", f"at least the {rotated} rotated channels")
    return QwenSparseAttention(
        **vars(dense),
        index_heads=config.size("indexer_n_heads"),
        index_dim=dim,
        index_norm_eps=llama.norm_eps(config),
        group=group,
        top_groups=budget // group,
    )


def ngrams(config: ModelConfig, name: str, earlier_tables: int) -> NgramEmbedding:
    order, taps = config.size("ngram_size", default=3), qwen3_5.taps(config, "ple_conv_kernel_size")
    if order < 2 or (taps - 1) * order > MOST_REACH:
        config.refuse("ngram_size", f"from 2 to {MOST_REACH} / (ple_conv_kernel_size - 1)")
    heads = (order - 1) * config.size("heads_per_ngram", default=8)
    hidden = config.size("hidden_size")
    if (dim := config.size("ple_embed_dim", default=hidden)) % heads:
        config.refuse("ple_embed_dim", f"a multiple of the {heads} heads")
    if (least := config.size("ngram_vocab_size_base", default=20_000_000)) > MOST_ROWS:
        config.refuse("ngram_vocab_size_base", f"at most {MOST_ROWS}")
    primes = filter(_is_prime, itertools.count(max(2, least)))  # each head takes the next
    sizes = tuple(itertools.islice(primes, earlier_tables * heads, (earlier_tables + 1) * heads))
    rows = sum(sizes) + -sum(sizes) % config.size("make_ngram_vocab_size_divisible_by", default=128)
    if rows % (shards := config.size("split_ngram_parts", default=512)):
        config.refuse("split_ngram_parts", f"a divisor of the table's {rows} rows")
    return NgramEmbedding(
        name=name,
        hidden=hidden,
        streams=config.size("hc_count", default=4),
        order=order,
        sizes=sizes,
        width=dim // heads,
        shards=shards,
        shard_rows=rows // shards,
        eos=_eos(config),
        taps=taps,
        norm_eps=llama.norm_eps(config),
    )


def _table_layers(config: ModelConfig) -> list[int]:
    """config.json counts them from one."""
    listed, layers = config.get("ple_layer_ids", []), config.size("num_hidden_layers")
    if not isinstance(listed, list) or any(
        type(n) is not int or not 0 < n <= layers for n in listed
    ):
        config.refuse("ple_layer_ids", f"a list of layers from 1 to {layers}")
    return sorted({number - 1 for number in listed})


def _eos(config: ModelConfig) -> int:
    """The decoder's own, which the wrapper's must not replace."""
    listed = config.section("text_config").get("eos_token_id", config.get("eos_token_id"))
    eos = listed[0] if isinstance(listed, list) and listed else listed
    if type(eos) is not int or not 0 <= eos < config.size("vocab_size"):
        config.refuse("eos_token_id", "a token, since n-grams begin anew after it")
    return eos


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))
