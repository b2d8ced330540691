# Replies held to a regex. Token 1 ends a reply in the checkpoints that benchmarks/ writes.
defaults: [chat]

clients: 48
requests: 96
prompt_tokens: 200
output_tokens: 120
fields: {regex: "( [a-m]{1,4})+", logit_bias: {"1": -100}}
