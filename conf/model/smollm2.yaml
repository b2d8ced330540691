# Numbers from the config.json of this checkpoint.
preset:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  config:
    attention_bias: false
    bos_token_id: 1
    eos_token_id: 2
    hidden_act: silu
    hidden_size: 576
    intermediate_size: 1536
    max_position_embeddings: 8192
    mlp_bias: false
    model_type: llama
    num_attention_heads: 9
    num_hidden_layers: 30
    num_key_value_heads: 3
    pad_token_id: 2
    rms_norm_eps: 1.0e-05
    rope_theta: 100000
    tie_word_embeddings: true
    torch_dtype: bfloat16
    vocab_size: 49152
