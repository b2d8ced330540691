# Long conversations, in which each turn repeats the prompt before it.
defaults: [chat]

clients: 8
requests: 8
prompt_tokens: 8192
output_tokens: 96
spread: 0.25
turns: 8
