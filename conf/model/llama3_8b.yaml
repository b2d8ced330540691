# Numbers from the base model's config.json, as copied in ai-dynamo/aiconfigurator at 095f58a51c.
preset:
  path: meta-llama/Llama-3.1-8B-Instruct
  config:
    attention_bias: false
    bos_token_id: 128000
    eos_token_id: 128001
    hidden_act: silu
    hidden_size: 4096
    intermediate_size: 14336
    max_position_embeddings: 131072
    mlp_bias: false
    model_type: llama
    num_attention_heads: 32
    num_hidden_layers: 32
    num_key_value_heads: 8
    rms_norm_eps: 1.0e-05
    rope_scaling:
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
      rope_type: llama3
    rope_theta: 500000.0
    tie_word_embeddings: false
    torch_dtype: bfloat16
    vocab_size: 128256
