# One user alone.
defaults: [chat]

clients: 1
requests: 4
prompt_tokens: 128
spread: 0
