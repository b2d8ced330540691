_target_: framework.tasks.generate.run
chat: null           # whether `prompt` is a user's turn; null: if the model has a chat template
max_tokens: null     # null: to the end of the reply or the context
temperature: null    # null, here and below: the model's default
top_p: null
top_k: null
seed: null           # for sampling; null: a new one for each request
