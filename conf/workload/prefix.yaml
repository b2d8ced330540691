# Short questions after long shared prompts.
defaults: [chat]

clients: 64
requests: 256
prompt_tokens: 128
output_tokens: 128
prefix_tokens: 3072
