# Sampling with filters and a penalty.
defaults: [chat]

clients: 96
requests: 96
prompt_tokens: 300
output_tokens: 400
fields: {temperature: 0.7, top_p: 0.9, top_k: 20, presence_penalty: 0.5}
