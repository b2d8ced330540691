# Numbers from the config.json of this checkpoint.
preset:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  config:
    attention_bias: false
    attention_multiplier: 0.015625
    bos_token_id: 0
    embedding_multiplier: 12.0
    eos_token_id: 0
    hidden_act: silu
    hidden_size: 1024
    intermediate_size: 512
    logits_scaling: 6.0
    max_position_embeddings: 131072
    model_type: granitemoe
    num_attention_heads: 16
    num_experts_per_tok: 8
    num_hidden_layers: 24
    num_key_value_heads: 8
    num_local_experts: 32
    pad_token_id: 0
    residual_multiplier: 0.22
    rms_norm_eps: 1.0e-06
    rope_theta: 1500000.0
    tie_word_embeddings: true
    torch_dtype: bfloat16
    vocab_size: 49155
