"""The tensors of a generated checkpoint. Their order decides their random values."""

from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

NARROW = ["in_proj_a", "in_proj_b"]  # Gated DeltaNet's, which releases leave in 16 bits


def attention_shapes(c: Config) -> Shapes:
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    if "kv_lora_rank" in c:
        nope, rope, rank = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["kv_lora_rank"]
        if q_rank := c.get("q_lora_rank"):
            yield "q_a_proj.weight", (q_rank, hidden)
            yield "q_a_layernorm.weight", (q_rank,)
            yield "q_b_proj.weight", (heads * (nope + rope), q_rank)
        else:
            yield "q_proj.weight", (heads * (nope + rope), hidden)
        yield "kv_a_proj_with_mqa.weight", (rank + rope, hidden)
        yield "kv_a_layernorm.weight", (rank,)
        yield "kv_b_proj.weight", (heads * (nope + c["v_head_dim"]), rank)
        yield "o_proj.weight", (hidden, heads * c["v_head_dim"])
        return
    head = c.get("head_dim") or hidden // heads
    yield "q_proj.weight", (heads * head * (2 if c.get("attn_output_gate") else 1), hidden)
    yield "k_proj.weight", (c["num_key_value_heads"] * head, hidden)
    yield "v_proj.weight", (c["num_key_value_heads"] * head, hidden)
    yield "o_proj.weight", (hidden, heads * head)
    if c["model_type"].startswith("qwen3"):
        yield "q_norm.weight", (head,)
        yield "k_norm.weight", (head,)
    if c["model_type"] == "gpt_oss":
        yield "sinks", (heads,)
        yield "q_proj.bias", (heads * head,)
        yield from ((f"{x}_proj.bias", (c["num_key_value_heads"] * head,)) for x in "kv")
        yield "o_proj.bias", (hidden,)


def delta_net_shapes(c: Config) -> Shapes:
    hidden, heads, head = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + heads * head
    yield "in_proj_qkv.weight", (mixed, hidden)
    yield "in_proj_z.weight", (heads * head, hidden)
    yield from ((f"{name}.weight", (heads, hidden)) for name in NARROW)
    yield "conv1d.weight", (mixed, 1, c["linear_conv_kernel_dim"])
    yield "dt_bias", (heads,)
    yield "A_log", (heads,)
    yield "norm.weight", (head,)
    yield "out_proj.weight", (hidden, heads * head)


def mxfp4_expert_shapes(c: Config) -> Shapes:
    hidden, inner, experts = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    yield "router.weight", (experts, hidden)
    yield "router.bias", (experts,)
    for name, rows, cols in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        yield f"experts.{name}_proj_blocks", (experts, rows, cols // 32, 16)
        yield f"experts.{name}_proj_scales", (experts, rows, cols // 32)
        yield f"experts.{name}_proj_bias", (experts, rows)


def gated_mlp_shapes(prefix: str, hidden: int, inner: int) -> Shapes:
    yield f"{prefix}gate_proj.weight", (inner, hidden)
    yield f"{prefix}up_proj.weight", (inner, hidden)
    yield f"{prefix}down_proj.weight", (hidden, inner)


def mlp_shapes(c: Config, layer: int) -> Shapes:
    hidden = c["hidden_size"]
    if c["model_type"] == "gpt_oss":
        yield from mxfp4_expert_shapes(c)
        return
    experts = c.get("n_routed_experts") or c.get("num_experts")
    if not experts or layer < c.get("first_k_dense_replace", 0):
        yield from gated_mlp_shapes("", hidden, c["intermediate_size"])
        return
    inner = c["moe_intermediate_size"]
    yield "gate.weight", (experts, hidden)
    if c.get("topk_method") == "noaux_tc":
        yield "gate.e_score_correction_bias", (experts,)
    for expert in range(experts):
        yield from gated_mlp_shapes(f"experts.{expert}.", hidden, inner)
    if shared := c.get("n_shared_experts"):
        yield from gated_mlp_shapes("shared_experts.", hidden, inner * shared)
    if width := c.get("shared_expert_intermediate_size"):
        yield from gated_mlp_shapes("shared_expert.", hidden, width)
        yield "shared_expert_gate.weight", (1, hidden)


def is_hybrid(c: Config) -> bool:
    return c["model_type"].startswith("qwen3_5")


def root(c: Config) -> str:
    return "model.language_model" if is_hybrid(c) else "model"


def layer_shapes(c: Config, layer: int) -> Shapes:
    prefix = f"{root(c)}.layers.{layer}."
    yield f"{prefix}input_layernorm.weight", (c["hidden_size"],)
    yield f"{prefix}post_attention_layernorm.weight", (c["hidden_size"],)
    if is_hybrid(c) and c["layer_types"][layer] == "linear_attention":
        yield from ((f"{prefix}linear_attn.{name}", shape) for name, shape in delta_net_shapes(c))
    else:
        yield from ((f"{prefix}self_attn.{name}", shape) for name, shape in attention_shapes(c))
    yield from ((f"{prefix}mlp.{name}", shape) for name, shape in mlp_shapes(c, layer))


def outer_shapes(c: Config) -> Shapes:
    yield f"{root(c)}.embed_tokens.weight", (c["vocab_size"], c["hidden_size"])
    yield f"{root(c)}.norm.weight", (c["hidden_size"],)
    if not c.get("tie_word_embeddings"):
        yield "lm_head.weight", (c["vocab_size"], c["hidden_size"])
