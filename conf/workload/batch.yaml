# Offline work, with a full batch.
defaults: [chat]

clients: 256
requests: 768
prompt_tokens: 256
