# Numbers from the copies of config.json in several public engines' tests, which agree.
preset:
  path: Qwen/Qwen3.8-Flash-Next
  config:
    attention_bias: false
    bos_token_id: 248044
    dtype: bfloat16
    eos_token_id: 248044
    full_attention_interval: 4
    hc_count: 4
    hc_lowrank: 320
    head_dim: 256
    heads_per_ngram: 8
    hidden_act: silu
    hidden_size: 2560
    indexer_budget: 2048
    indexer_compress_ratio: 4
    indexer_head_dim: 128
    indexer_kv_heads: 1
    indexer_n_heads: 4
    linear_conv_kernel_dim: 4
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 48
    linear_value_head_dim: 128
    make_ngram_vocab_size_divisible_by: 128
    mamba_ssm_dtype: float32
    max_position_embeddings: 262144
    model_type: qwen4_exp
    moe_intermediate_size: 640
    mtp_num_hidden_layers: 1
    mtp_use_dedicated_embeddings: false
    ngram_size: 3
    ngram_vocab_size_base: 20000000
    num_attention_heads: 24
    num_experts: 512
    num_experts_per_tok: 10
    num_hidden_layers: 48
    num_key_value_heads: 2
    output_gate_type: sigmoid
    partial_rotary_factor: 0.25
    ple_conv_kernel_size: 4
    ple_embed_dim: 2560
    ple_layer_ids: [2]
    rms_norm_eps: 1.0e-06
    rope_parameters:
      mrope_interleaved: true
      mrope_section: [11, 11, 10]
      partial_rotary_factor: 0.25
      rope_theta: 10000000
      rope_type: default
    shared_expert_intermediate_size: 640
    split_ngram_parts: 128
    tie_word_embeddings: false
    vocab_size: 248320
