# The five likeliest tokens at each step.
defaults: [chat]

clients: 48
requests: 96
prompt_tokens: 200
output_tokens: 120
fields: {logprobs: 5}
