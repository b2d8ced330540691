# Prompts that nearly fill a context of 32,768 tokens.
defaults: [chat]

clients: 3
requests: 6
prompt_tokens: 28000
output_tokens: 96
spread: 0.1
