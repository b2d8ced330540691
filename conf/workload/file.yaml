# Your own prompts, from workload.path.
defaults: [chat]

requests: null
prompt_tokens: null
spread: 0
