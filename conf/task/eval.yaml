_target_: framework.tasks.eval.run
reference: {}        # keys laid over the plain config to compare with; null: perplexity alone
window: 1024         # tokens scored as one sequence
max_tokens: 32768    # tokens scored in all
