# Long prompts, and one token in reply.
defaults: [chat]

clients: 8
requests: 32
prompt_tokens: 4096
output_tokens: 1
spread: 0
